"""Build engine.pyx beside an installed cohercast: python setup.py build_ext --inplace"""

from Cython.Build import cythonize
from setuptools import setup

import cohercast

setup(name="engine", py_modules=[], ext_modules=cythonize("engine.pyx", include_path=[cohercast.get_include()]))
