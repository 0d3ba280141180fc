/* pyfftw's .pxd includes fftw3.h, which its wheel does not ship. It needs only this name. */
typedef struct fftw_iodim_opaque fftw_iodim;
