/* What the C files share. They use only Python 3.11's limited API, so one build serves every later version. */
#ifndef TIERCACHE_NATIVE_H
#define TIERCACHE_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* -DPORTABLE leaves the AVX2 loops out, so that tests can compare the two kinds on one processor. */
#if defined(__x86_64__) && !defined(PORTABLE)
#define WITH_AVX2 1
#define USE_AVX2 __builtin_cpu_supports("avx2")
#else
#define USE_AVX2 0
#endif

/* The functions of the module. `Compiled` in __init__.py describes them. */
PyObject *resize(PyObject *module, PyObject *list);
PyObject *find_libjpeg(PyObject *module, PyObject *path);
PyObject *decode_jpeg(PyObject *module, PyObject *arguments);
PyObject *slices(PyObject *module, PyObject *arguments);
PyObject *scatter(PyObject *module, PyObject *arguments);
PyObject *join_into(PyObject *module, PyObject *arguments);
PyObject *checksums(PyObject *module, PyObject *arguments);
PyObject *read_pieces(PyObject *module, PyObject *arguments);
PyObject *permute(PyObject *module, PyObject *table);
PyObject *count_keys(PyObject *module, PyObject *arguments);

#endif
