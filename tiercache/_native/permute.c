/* The permutations of `_order/hashing.py`. NumPy needs hundreds of calls for one, which dominates a short one. */
#include "native.h"

#include <math.h>

#define GOLDEN_GAMMA 0x9E3779B97F4A7C15u
#define FIRST_MULTIPLIER 0xBF58476D1CE4E5B9u
#define SECOND_MULTIPLIER 0x94D049BB133111EBu
#define ROUNDS 8

static uint64_t permuted(uint64_t position, uint64_t size, uint64_t first_key) {
    uint64_t rows = (uint64_t)sqrt((double)size) + 1, columns = (size + rows - 1) / rows;
    uint64_t halves[2] = {position / columns, position % columns}, moduli[2] = {rows, columns};
    do {
        uint64_t key = first_key;
        for (int number = 0; number < ROUNDS; number++) {
            int side = number % 2;
            key = key * SECOND_MULTIPLIER + GOLDEN_GAMMA;
            uint64_t noise = (halves[1 - side] + key) * FIRST_MULTIPLIER;
            noise = (noise ^ noise >> 32) * SECOND_MULTIPLIER >> 32;
            halves[side] += noise * moduli[side] >> 32;
            if (halves[side] >= moduli[side]) halves[side] -= moduli[side];
        }
        position = halves[0] * columns + halves[1];
    } while (position >= size);
    return position;
}

PyObject *permute(PyObject *module, PyObject *argument) {
    Py_buffer table;
    if (PyObject_GetBuffer(argument, &table, PyBUF_WRITABLE)) return NULL;
    Py_ssize_t count = table.len / 24, at = 0;
    uint64_t *positions = table.buf, *sizes = positions + count, *keys = sizes + count;
    for (; at < count && positions[at] < sizes[at] && sizes[at] <= INT64_MAX; at++)
        positions[at] = permuted(positions[at], sizes[at], keys[at]);
    PyBuffer_Release(&table);
    if (at == count) Py_RETURN_NONE;
    PyErr_SetString(PyExc_ValueError, "a position lies outside its permutation");
    return NULL;
}
