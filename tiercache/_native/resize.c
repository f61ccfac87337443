/* Pillow's antialiased resize, from interleaved pixels into planes.
 *
 * Like Pillow it filters across, rounds to 8 bits, and filters down. A filter is fast only where it adds whole lines,
 * so each strip of 32 rows is transposed, filtered, and transposed back, which also parts the channels and mirrors.
 * In between, values are signed: a pixel minus 128. The portable loops and the AVX2 loops give the same integers.
 */
#include "native.h"

#include <math.h>
#ifdef WITH_AVX2
#include <immintrin.h>
#endif

enum {
    LINE = 32,     /* the bytes of a vector, and the rows of a strip */
    BLOCK = 16,    /* the columns that are transposed at once */
    ONE = 1 << 14, /* a weight of 1 */
    SIGN = 0x80,
    /* Each product is rounded to 1/128, so this many are off by a quarter at most, and a flat image stays flat. */
    MOST_TAPS = 64,
};

typedef Py_ssize_t Size;

/* Output i is the sum of `taps` inputs from firsts[i] on, each times its weight. */
typedef struct {
    double edge, ratio;
    Size inputs, outputs, taps, *firsts;
    int16_t *weights;
} Axis;

typedef struct {
    Py_buffer source, target;
    Axis rows, columns;
    int is_mirrored, is_cubic;
} Job;

typedef struct {
    /* Transposes LINE rows of BLOCK pixel values into BLOCK signed lines. */
    void (*to_lines)(const uint8_t *const *rows, Size at, uint8_t *lines);
    /* Transposes BLOCK lines into LINE rows. */
    void (*to_rows)(const uint8_t *lines, uint8_t *rows, Size stride);
    /* Filters `count` neighbouring lines, whose taps are `step` bytes apart, and XORs the results with `sign`. */
    void (*filter)(const uint8_t *in, Size step, const int16_t *weights, Size taps, Size count, uint8_t *out,
                   Size out_step, uint8_t sign);
} Loops;

/* Four perfect shuffles transpose 16 by 16 bytes. */
static inline void transpose(uint8_t *block) {
    uint8_t other[BLOCK * BLOCK];
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < 128; i++) other[2 * i] = block[i], other[2 * i + 1] = block[128 + i];
        for (int i = 0; i < 128; i++) block[2 * i] = other[i], block[2 * i + 1] = other[128 + i];
    }
}

static inline void to_lines(const uint8_t *const *rows, Size at, uint8_t *lines) {
    uint8_t block[BLOCK * BLOCK];
    for (int half = 0; half < LINE; half += BLOCK) {
        for (int i = 0; i < BLOCK; i++) memcpy(block + i * BLOCK, rows[half + i] + at, BLOCK);
        for (int i = 0; i < BLOCK * BLOCK; i++) block[i] ^= SIGN;
        transpose(block);
        for (int i = 0; i < BLOCK; i++) memcpy(lines + i * LINE + half, block + i * BLOCK, BLOCK);
    }
}

static inline void to_rows(const uint8_t *lines, uint8_t *rows, Size stride) {
    uint8_t block[BLOCK * BLOCK];
    for (int half = 0; half < LINE; half += BLOCK) {
        for (int i = 0; i < BLOCK; i++) memcpy(block + i * BLOCK, lines + i * LINE + half, BLOCK);
        transpose(block);
        for (int i = 0; i < BLOCK; i++) memcpy(rows + (half + i) * stride, block + i * BLOCK, BLOCK);
    }
}

static inline void filter(const uint8_t *in, Size step, const int16_t *weights, Size taps, Size count,
                          uint8_t *restrict out, Size out_step, uint8_t sign) {
    for (; count--; in += LINE, out += out_step) {
        int16_t sums[LINE];
        for (int i = 0; i < LINE; i++) sums[i] = 64;
        for (Size tap = 0; tap < taps; tap++) {
            /* (value * weight + 64) >> 7, with the weight in two parts so that 16 bits are enough. */
            const int16_t high = weights[tap] >> 7, low = weights[tap] & 127;
            const int8_t *values = (const int8_t *)in + tap * step;
#pragma GCC unroll 1
            for (int i = 0; i < LINE; i++) sums[i] += values[i] * high + ((int16_t)(values[i] * low + 64) >> 7);
        }
        for (int i = 0; i < LINE; i++) {
            const int16_t value = sums[i] >> 7, above = value < -128 ? -128 : value;
            out[i] = (above > 127 ? 127 : above) ^ sign;
        }
    }
}

#ifdef WITH_AVX2
#define AVX2 __attribute__((target("avx2")))

/* Transposes each half of 16 vectors. Eight are finished at a time, so that they stay in registers. */
AVX2 static inline void transpose_avx2(__m256i *v) {
    __m256i a[BLOCK], b[BLOCK / 2];
    for (int i = 0; i < 8; i++)
        a[i] = _mm256_unpacklo_epi8(v[i], v[i + 8]), a[i + 8] = _mm256_unpackhi_epi8(v[i], v[i + 8]);
#define SHUFFLE(from, to)                                                                                              \
    for (int i = 0; i < 4; i++)                                                                                        \
    (to)[2 * i] = _mm256_unpacklo_epi8((from)[i], (from)[i + 4]),                                                      \
    (to)[2 * i + 1] = _mm256_unpackhi_epi8((from)[i], (from)[i + 4])
    for (int half = 0; half < BLOCK; half += 8) {
        SHUFFLE(a + half, b);
        SHUFFLE(b, a + half);
        SHUFFLE(a + half, v + half);
    }
}

AVX2 static inline void to_lines_avx2(const uint8_t *const *rows, Size at, uint8_t *lines) {
    __m256i v[BLOCK];
    for (int i = 0; i < BLOCK; i++) {
        const __m256i low = _mm256_castsi128_si256(_mm_loadu_si128((const void *)(rows[i] + at)));
        v[i] = _mm256_inserti128_si256(low, _mm_loadu_si128((const void *)(rows[BLOCK + i] + at)), 1);
    }
    transpose_avx2(v);
    for (int i = 0; i < BLOCK; i++) ((__m256i *)lines)[i] = _mm256_xor_si256(v[i], _mm256_set1_epi8((char)SIGN));
}

AVX2 static inline void to_rows_avx2(const uint8_t *lines, uint8_t *rows, Size stride) {
    __m256i v[BLOCK];
    for (int i = 0; i < BLOCK; i++) v[i] = ((const __m256i *)lines)[i];
    transpose_avx2(v);
    for (int i = 0; i < BLOCK; i++) {
        *(__m128i *)(rows + i * stride) = _mm256_castsi256_si128(v[i]);
        *(__m128i *)(rows + (BLOCK + i) * stride) = _mm256_extracti128_si256(v[i], 1);
    }
}

AVX2 static inline void filter_avx2(const uint8_t *in, Size step, const int16_t *restrict weights, Size taps,
                                    Size count, uint8_t *restrict out, Size out_step, uint8_t sign) {
    const __m256i zero = _mm256_setzero_si256();
    for (; count--; in += LINE, out += out_step) {
        __m256i low = _mm256_set1_epi16(64), high = low;
        for (Size tap = 0; tap < taps; tap++) {
            const __m256i values = *(const __m256i *)(in + tap * step), weight = _mm256_set1_epi16(weights[tap]);
            low = _mm256_add_epi16(low, _mm256_mulhrs_epi16(_mm256_unpacklo_epi8(zero, values), weight));
            high = _mm256_add_epi16(high, _mm256_mulhrs_epi16(_mm256_unpackhi_epi8(zero, values), weight));
        }
        const __m256i packed = _mm256_packs_epi16(_mm256_srai_epi16(low, 7), _mm256_srai_epi16(high, 7));
        _mm256_storeu_si256((void *)out, _mm256_xor_si256(packed, _mm256_set1_epi8((char)sign)));
    }
}
#endif

static double radius_of(const Axis *axis, bool is_cubic) { return (1 + is_cubic) * fmax(axis->ratio, 1); }

static double cubic(double x) {
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

/* Rounds the running total of the weights, and not each weight, so that they add up to exactly ONE. */
static void weigh(const Axis *axis, bool is_cubic) {
    const double radius = radius_of(axis, is_cubic), scale = 1 / fmax(axis->ratio, 1);
    for (Size i = 0; i < axis->outputs; i++) {
        const double centre = axis->edge + (i + 0.5) * axis->ratio;
        const Size wanted = (Size)(centre - radius + 0.5), last = axis->inputs - axis->taps;
        const Size first = axis->firsts[i] = wanted < 0 ? 0 : wanted > last ? last : wanted;
        double totals[MOST_TAPS], total = 0;
        for (Size tap = 0; tap < axis->taps; tap++) {
            const double x = fabs(first + tap + 0.5 - centre) * scale;
            totals[tap] = total += is_cubic ? cubic(x) : (1 - x + fabs(1 - x)) / 2;
        }
        const double unit = ONE / total;
        for (int tap = 0, given = 0; tap < axis->taps; tap++)
            given += axis->weights[i * axis->taps + tap] = (int)(totals[tap] * unit + (ONE + 0.5)) - ONE - given;
    }
}

/* The usual numbers of taps get loops of their own, in which the weights stay in registers. */
#define FILTER(in, step, weights, taps, ...)                                                                           \
    ((taps) == 2   ? loops.filter(in, step, weights, 2, __VA_ARGS__)                                                   \
     : (taps) == 3 ? loops.filter(in, step, weights, 3, __VA_ARGS__)                                                   \
     : (taps) == 4 ? loops.filter(in, step, weights, 4, __VA_ARGS__)                                                   \
                   : loops.filter(in, step, weights, taps, __VA_ARGS__))

static Size whole_lines(Size size) { return (size + LINE - 1) / LINE * LINE; }

/* Returns false if memory ran out. */
static inline __attribute__((always_inline)) bool run(const Job *job, const Loops loops) {
    Axis down = job->rows, across = job->columns;
    const Size channels = job->source.shape[2], values = across.inputs * channels, in_stride = job->source.strides[0];
    const Size width = whole_lines(across.outputs), stride = channels * width, *out_strides = job->target.strides;
    const Size sizes[] = {
        whole_lines(values) * LINE, stride * LINE, stride * (LINE + down.taps), width,
        whole_lines((down.outputs + across.outputs) * sizeof(Size)),
        whole_lines((down.outputs * down.taps + across.outputs * across.taps) * sizeof(int16_t)),
    };
    uint8_t *const lines = aligned_alloc(LINE, sizes[0] + sizes[1] + sizes[2] + sizes[3] + sizes[4] + sizes[5]);
    if (!lines) return false;
    uint8_t *const narrowed = lines + sizes[0], *const held = narrowed + sizes[1], *const spare = held + sizes[2];
    down.firsts = (Size *)(spare + sizes[3]), across.firsts = down.firsts + down.outputs;
    down.weights = (int16_t *)(spare + sizes[3] + sizes[4]), across.weights = down.weights + down.outputs * down.taps;
    weigh(&down, job->is_cubic), weigh(&across, job->is_cubic);

    /* `held` has the rows from `held_top` on, filtered across. */
    for (Size y = 0, top = down.firsts[0], held_top = top; y < down.outputs; top += LINE) {
        const uint8_t *rows[LINE];
        for (Size i = 0; i < LINE; i++)
            rows[i] = (uint8_t *)job->source.buf + Py_MIN(top + i, down.inputs - 1) * in_stride;
        if (values < BLOCK)
            for (Size i = 0; i < values * LINE; i++) lines[i] = rows[i % LINE][i / LINE] ^ SIGN;
        else
            for (Size at = 0; at < values; at += BLOCK) /* the last block overlaps the one before it */
                loops.to_lines(rows, Py_MIN(at, values - BLOCK), lines + Py_MIN(at, values - BLOCK) * LINE);

        /* The processor does not foresee 32 short rows, so the next strip is fetched meanwhile. */
        Size next_row = top + LINE, next_at = 0;
        const Size next_end = Py_MIN(top + 2 * LINE, down.inputs), fetches = LINE * (values / 64 + 2) / across.outputs;
        for (Size x = 0; x < across.outputs; x++) {
            FILTER(lines + across.firsts[x] * channels * LINE, channels * LINE, across.weights + x * across.taps,
                   across.taps, channels, narrowed + (job->is_mirrored ? across.outputs - 1 - x : x) * LINE,
                   width * LINE, 0);
            for (Size i = 0; i <= fetches && next_row < next_end; i++) {
                __builtin_prefetch((uint8_t *)job->source.buf + next_row * in_stride + next_at, 0, 2);
                if ((next_at += 64) >= values + 63) next_row++, next_at = 0;
            }
        }
        for (Size at = 0; at < stride; at += BLOCK)
            loops.to_rows(narrowed + at * LINE, held + (top - held_top) * stride + at, stride);

        for (; y < down.outputs && down.firsts[y] + down.taps <= top + LINE; y++)
            for (Size plane = 0; plane < job->target.shape[0]; plane++) {
                const uint8_t *in = held + (down.firsts[y] - held_top) * stride + (channels > 1 ? plane : 0) * width;
                uint8_t *out = (uint8_t *)job->target.buf + plane * out_strides[0] + y * out_strides[1];
                const Size direct = out_strides[2] == 1 ? across.outputs / LINE * LINE : 0;
                FILTER(in, stride, down.weights + y * down.taps, down.taps, direct / LINE, out, LINE, SIGN);
                loops.filter(in + direct, stride, down.weights + y * down.taps, down.taps, (width - direct) / LINE,
                             spare, LINE, SIGN);
                for (Size x = direct; x < across.outputs; x++) out[x * out_strides[2]] = spare[x - direct];
            }
        const Size kept_top = y < down.outputs ? Py_MIN(down.firsts[y], top + LINE) : top + LINE;
        memmove(held, held + (kept_top - held_top) * stride, (top + LINE - kept_top) * stride);
        held_top = kept_top;
    }
    free(lines);
    return true;
}

#ifdef WITH_AVX2
AVX2 __attribute__((flatten)) static bool run_avx2(const Job *job) {
    return run(job, (Loops){to_lines_avx2, to_rows_avx2, filter_avx2});
}
#endif

static bool run_best(const Job *job) {
#ifdef WITH_AVX2
    if (USE_AVX2) return run_avx2(job);
#endif
    return run(job, (Loops){to_lines, to_rows, filter});
}

/* Fills in an axis, and says whether its outputs lie over its inputs. NaN fails each comparison. */
static bool measure(Axis *axis, Size inputs, Size outputs, bool is_cubic) {
    const double taps = ceil(2 * radius_of(axis, is_cubic)), slack = 1e-3;
    if (!(inputs > 0 && outputs > 0 && axis->ratio > 0 && taps <= MOST_TAPS && axis->edge >= 0 &&
          axis->edge + outputs * axis->ratio <= inputs + slack))
        return false;
    axis->inputs = inputs, axis->outputs = outputs, axis->taps = Py_MIN((Size)taps, inputs);
    return true;
}

static bool parse(PyObject *item, Job *job) {
    PyObject *source, *target;
    const Py_buffer *in = &job->source, *out = &job->target;
    if (!PyArg_ParseTuple(item, "OOddddpp", &source, &target, &job->rows.edge, &job->rows.ratio, &job->columns.edge,
                          &job->columns.ratio, &job->is_mirrored, &job->is_cubic) ||
        PyObject_GetBuffer(source, &job->source, PyBUF_STRIDES) ||
        PyObject_GetBuffer(target, &job->target, PyBUF_STRIDED))
        return false;
    if (in->ndim == 3 && out->ndim == 3 && in->itemsize == 1 && out->itemsize == 1 && in->shape[2] > 0 &&
        (in->shape[2] == 1 || (in->shape[2] == out->shape[0] && in->strides[2] == 1)) &&
        (in->shape[1] == 1 || in->strides[1] == in->shape[2]) &&
        measure(&job->rows, in->shape[0], out->shape[1], job->is_cubic) &&
        measure(&job->columns, in->shape[1], out->shape[2], job->is_cubic))
        return true;
    PyErr_SetString(PyExc_ValueError, "the arrays or the box of a resize do not fit together");
    return false;
}

PyObject *resize(PyObject *module, PyObject *list) {
    const Size count = PyList_Size(list);
    if (count < 0) return NULL;
    Job *jobs = calloc(count + 1, sizeof(Job));
    if (!jobs) return PyErr_NoMemory();
    bool is_ok = true;
    for (Size i = 0; is_ok && i < count; i++) {
        PyObject *item = PyList_GetItem(list, i);
        is_ok = item && parse(item, &jobs[i]);
    }
    if (is_ok) {
        Py_BEGIN_ALLOW_THREADS
        for (Size i = 0; is_ok && i < count; i++) is_ok = run_best(&jobs[i]);
        Py_END_ALLOW_THREADS
        if (!is_ok) PyErr_NoMemory();
    }
    for (Size i = 0; i < count; i++) PyBuffer_Release(&jobs[i].source), PyBuffer_Release(&jobs[i].target);
    free(jobs);
    return is_ok ? Py_NewRef(Py_None) : NULL;
}
