/* Searching the sorted keys of `_tiers/extents.py`. NumPy compares them a byte at a time, and waits for each miss. */
#include "native.h"

#include <endian.h>

#define KEY_BYTES 24
/* So many searches take turns, so that their cache misses overlap. */
#define LANES 16

static uint64_t word_at(const char *key, int number) {
    uint64_t word;
    memcpy(&word, key + 8 * number, 8);
    return be64toh(word);
}

/* It has no branches, since no processor could predict them. */
static bool is_at_most(const char *key, const char *limit) {
    bool result = true;
    for (int number = KEY_BYTES / 8 - 1; number >= 0; number--) {
        uint64_t ours = word_at(key, number), theirs = word_at(limit, number);
        result = (ours < theirs) | ((ours == theirs) & result);
    }
    return result;
}

static void search_lanes(const char *keys, int64_t size, const char *limits, int lanes, char *counts) {
    int64_t firsts[LANES] = {0};
    for (int64_t left = size, half; left > 1; left -= half) {
        half = left / 2;
        for (int lane = 0; lane < lanes; lane++) {
            firsts[lane] += half & -(int64_t)is_at_most(keys + KEY_BYTES * (firsts[lane] + half), limits + KEY_BYTES * lane);
            __builtin_prefetch(keys + KEY_BYTES * (firsts[lane] + (left - half) / 2));
        }
    }
    for (int lane = 0; size && lane < lanes; lane++)
        firsts[lane] += is_at_most(keys + KEY_BYTES * firsts[lane], limits + KEY_BYTES * lane);
    memcpy(counts, firsts, 8 * lanes);
}

PyObject *count_keys(PyObject *module, PyObject *arguments) {
    Py_buffer keys, limits, counts;
    if (!PyArg_ParseTuple(arguments, "y*y*w*", &keys, &limits, &counts)) return NULL;
    Py_ssize_t count = limits.len / KEY_BYTES;
    bool fits = counts.len == 8 * count;
    for (Py_ssize_t at = 0; fits && at < count; at += LANES) {
        int lanes = count - at < LANES ? count - at : LANES;
        search_lanes(keys.buf, keys.len / KEY_BYTES, (char *)limits.buf + KEY_BYTES * at, lanes, (char *)counts.buf + 8 * at);
    }
    PyBuffer_Release(&keys), PyBuffer_Release(&limits), PyBuffer_Release(&counts);
    if (fits) Py_RETURN_NONE;
    PyErr_SetString(PyExc_ValueError, "the columns differ in length");
    return NULL;
}
