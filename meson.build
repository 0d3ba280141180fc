project(
  'cohercast', 'c', 'cython',
  version: '0.2.0',
  license: 'BSD-3-Clause',
  meson_version: '>=1.3',
  default_options: ['buildtype=release', 'c_std=gnu11'],
)

py = import('python').find_installation(pure: false)
cc = meson.get_compiler('c')
if cc.get_argument_syntax() != 'gcc'
  error('cohercast needs GCC or Clang: its kernels use their vector types')
endif

numpy_include = run_command(py, '-c', 'import numpy; print(numpy.get_include())', check: true).stdout().strip()
checks = get_option('bounds_checks') ? 'True' : 'False'
cython = meson.get_compiler('cython').cmd_array() + [
  '-3', '--depfile', '--fast-fail', '-I' + meson.project_source_root() / 'src',
  '-Xboundscheck=' + checks, '-Xinitializedcheck=' + checks, '-Xwraparound=False', '-Xcdivision=True',
  '-Xcpow=True', '-Xauto_pickle=False', '-Xfreethreading_compatible=True',
]
add_project_arguments(
  '-I' + numpy_include, '-I' + meson.project_source_root() / 'src/cohercast/_kernels/include',
  '-I' + meson.project_source_root() / 'src/cohercast/_kernels/platform',
  '-DNPY_NO_DEPRECATED_API=NPY_2_0_API_VERSION', '-fno-math-errno', '-ffp-contract=fast',
  language: 'c',
)
libraries = [dependency('threads'), cc.find_library('m', required: false)]

instruction_sets = {'baseline': []}
if host_machine.cpu_family() == 'x86_64' and not get_option('baseline_only')
  add_project_arguments('-DCOHERCAST_AVX_BUILDS', language: 'c')
  instruction_sets += {
    'avx2': ['-mavx2', '-mfma'],
    'avx512': ['-mavx2', '-mfma', '-mavx512f', '-mavx512dq', '-mavx512vl'],
  }
endif

# Module: [source, C flags]. One source may be built several times under different names.
extensions = {}
foreach name : [
  '_kernels/platform/cpu', '_kernels/platform/threads', '_kernels/online/engine', '_kernels/online/stage',
  '_kernels/online/calibrators/readers',
  '_kernels/fftw', '_kernels/welch', '_kernels/tally', 'embed/reconciler', 'embed/scorer',
]
  extensions += {name: [name, []]}
endforeach
# Stages of the tick. Those of the plain recursion are also built with one member of a fleet in each lane.
fleet_stages = ['queue', 'learners/equal_rows', 'learners/ridges', 'means', 'calibrators/plain']
stages = fleet_stages + [
  'learners/guard', 'learners/mint', 'learners/running_ridges', 'learners/projections', 'learners/sparse_window',
  'learners/stack', 'learners/nonnegative',
  'learners/feedback', 'learners/combiner', 'calibrators/conformal', 'calibrators/correlation',
]
# The kernels' loops are vectorised by hand and often short: the compiler's own versions only slow them.
by_hand = cc.get_supported_arguments(
  '-fno-tree-loop-vectorize', '-fno-tree-loop-distribute-patterns', '-fno-builtin-memcpy', '-fno-builtin-memset',
  '--param=max-completely-peeled-insns=4000',
)
if get_option('optimization') == '3'  # a sanitizer would take minutes to instrument every inlined copy
  by_hand += '-DCYTHON_INLINE=inline __attribute__((always_inline))'
endif
foreach isa, flags : instruction_sets
  # Both builds of a stage must round alike, so its source says what to fuse.
  tick = flags + by_hand + ['-ffp-contract=off', '-fno-tree-slp-vectorize']
  foreach stage : stages
    source = '_kernels/online' / stage
    extensions += {source + '_' + isa: [source, tick]}
    if stage in fleet_stages
      extensions += {source + '_fleet_' + isa: [source, tick + ['-DCOHERCAST_MEMBER_LANES']]}
    endif
  endforeach
  extensions += {'_kernels/spectra_' + isa: ['_kernels/spectra/spectra', flags + by_hand]}
  extensions += {'_kernels/linear_' + isa: ['_kernels/linalg/linear', flags]}
endforeach
extensions += {'_kernels/spectra_single': ['_kernels/spectra/spectra', ['-DCOHERCAST_ONE_LANE']]}

fs = import('fs')
translated = {}  # Cython's output is the same for every build of a source, but for the name of its entry point
foreach name, build : extensions
  source = build[0]
  if source not in translated
    c_file = source.underscorify() + '.c'
    translated += {source: custom_target(
      input: 'src/cohercast' / source + '.pyx', output: c_file, depfile: c_file + '.dep',
      command: cython + ['--module-name', 'cohercast.' + source.replace('/', '.'), '@INPUT@', '-o', '@OUTPUT@'],
    )}
  endif
  py.extension_module(
    fs.name(name), translated[source],
    c_args: build[1] + ['-DPyInit_@0@=PyInit_@1@'.format(fs.name(source), fs.name(name))],
    dependencies: libraries,
    subdir: 'cohercast' / fs.parent(name),
    install: true,
  )
endforeach

install_subdir(
  'src/cohercast',
  install_dir: py.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_directories: ['_kernels/linalg', '_kernels/spectra', '_kernels/include'],
)
