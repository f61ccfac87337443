/* The module's table of functions. It keeps no state. */
#include "native.h"

static PyObject *has_avx2(PyObject *module, PyObject *unused) { return PyBool_FromLong(USE_AVX2); }

static PyMethodDef functions[] = {
    {"has_avx2", has_avx2, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_compiled", .m_methods = functions};

PyMODINIT_FUNC PyInit__compiled(void) { return PyModuleDef_Init(&definition); }
