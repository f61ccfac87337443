/* The module's table of functions. It keeps no state. */
#include "native.h"

static PyObject *has_avx2(PyObject *module, PyObject *unused) { return PyBool_FromLong(USE_AVX2); }

static PyMethodDef functions[] = {
    {"has_avx2", has_avx2, METH_NOARGS, NULL},
    {"resize", resize, METH_O, NULL},
    {"find_libjpeg", find_libjpeg, METH_O, NULL},
    {"decode_jpeg", decode_jpeg, METH_VARARGS, NULL},
    {"slices", slices, METH_VARARGS, NULL},
    {"scatter", scatter, METH_VARARGS, NULL},
    {"join_into", join_into, METH_VARARGS, NULL},
    {"checksums", checksums, METH_VARARGS, NULL},
    {"read_pieces", read_pieces, METH_VARARGS, NULL},
    {"permute", permute, METH_O, NULL},
    {"count_keys", count_keys, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_compiled", .m_methods = functions};

PyMODINIT_FUNC PyInit__compiled(void) { return PyModuleDef_Init(&definition); }
