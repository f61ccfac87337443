/* Copying, checksumming and reading whole batches of pieces. `_protocol/segments.py` has the format of a segment. */
#include "native.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define PAGE_BYTES 16384
#define KEY_BYTES 24
#define PROBES 4
#define OPEN_FILES 32
#define STRETCH 64
#define READ_WITHOUT_WAITING 8 /* RWF_NOWAIT, which old headers lack */
/* Getting the GIL back can take a whole switch interval, so it is kept for a copy that is shorter than this. */
#define BRIEF_BYTES 262144
#define PREFETCHED_BYTES 512
#define LINE_BYTES 64
/* Pieces of these lengths end before the processor has learnt to fetch ahead, so several are copied side by side. */
#define LANES 4
#define LEAST_LANE_BYTES 1024
#define MOST_LANE_BYTES 16384

typedef uint64_t (*Hash)(const void *data, size_t length, uint64_t seed);

/* The rows of `segments.table_of`. */
enum { GENERATION, PAGES_AT, PAGES_BYTES, SUMS_AT, SUMS_BYTES, FIRST_PAGE, SKIP, LENGTH, KEY, ROWS = KEY + 3 };

static PyObject *refuse(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return NULL;
}

static int64_t number_at(const Py_buffer *column, Py_ssize_t at) {
    int64_t number; /* a column that came from the socket need not be aligned */
    memcpy(&number, (const char *)column->buf + 8 * at, 8);
    return number;
}

static bool is_inside(int64_t start, int64_t length, int64_t size) {
    return start >= 0 && length >= 0 && length <= size && start <= size - length;
}

/* Copying. */

typedef struct {
    char *to;
    const char *from;
    size_t length;
} Copy;

static bool suit_lanes(const Copy *copies) {
    bool suit = copies->length >= LEAST_LANE_BYTES && copies->length <= MOST_LANE_BYTES;
    for (int lane = 1; suit && lane < LANES; lane++) suit = copies[lane].length == copies->length;
    return suit;
}

/* Makes `LANES` copies of one length, and starts fetching as many that follow. */
static void copy_lanes(const Copy *copies) {
    Copy lanes[2 * LANES]; /* the compiler then knows that no write changes them */
    memcpy(lanes, copies, sizeof lanes);
    size_t length = lanes->length, done = 0;
    for (; done + LINE_BYTES <= length; done += LINE_BYTES)
        for (int lane = 0; lane < LANES; lane++) {
            size_t ahead = done + LEAST_LANE_BYTES;
            uintptr_t next = (uintptr_t)lanes[lane + LANES].from + ahead - length; /* that piece may be shorter */
            __builtin_prefetch(ahead < length ? lanes[lane].from + ahead : (const char *)next);
            memcpy(lanes[lane].to + done, lanes[lane].from + done, LINE_BYTES);
        }
    for (int lane = 0; lane < LANES; lane++) memcpy(lanes[lane].to + done, lanes[lane].from + done, length - done);
}

static void copy_all(const Copy *copies, Py_ssize_t count) {
    size_t total = 0;
    for (Py_ssize_t at = 0; at < count; at++) total += copies[at].length;
    PyThreadState *state = total >= BRIEF_BYTES ? PyEval_SaveThread() : NULL;
    for (Py_ssize_t at = 0; at < count; at++) {
        for (; at + 2 * LANES <= count && suit_lanes(copies + at); at += LANES) copy_lanes(copies + at);
        /* The processor finds the rest of a piece by itself, but cannot guess where the next ones start. */
        if (at + 2 < count)
            for (size_t line = 0; line < PREFETCHED_BYTES && line < copies[at + 2].length; line += LINE_BYTES)
                __builtin_prefetch(copies[at + 2].from + line);
        memcpy(copies[at].to, copies[at].from, copies[at].length);
    }
    if (state) PyEval_RestoreThread(state);
}

/* Returns the copies with their sources filled in, or NULL with an error. */
static Copy *copies_from(const Py_buffer *source, const Py_buffer *addresses, const Py_buffer *lengths) {
    if (addresses->len != lengths->len) return (Copy *)refuse("the columns differ in length");
    Copy *copies = calloc(lengths->len / 8 + 1, sizeof(Copy));
    if (!copies) return (Copy *)PyErr_NoMemory();
    for (Py_ssize_t at = 0; at < lengths->len / 8; at++) {
        int64_t address = number_at(addresses, at), length = number_at(lengths, at);
        if (!is_inside(address, length, source->len)) {
            free(copies);
            return (Copy *)refuse("a piece lies outside its source");
        }
        copies[at] = (Copy){NULL, (const char *)source->buf + address, length};
    }
    return copies;
}

PyObject *slices(PyObject *module, PyObject *arguments) {
    Py_buffer source, addresses, lengths;
    if (!PyArg_ParseTuple(arguments, "y*y*y*", &source, &addresses, &lengths)) return NULL;
    Py_ssize_t count = lengths.len / 8;
    Copy *copies = copies_from(&source, &addresses, &lengths);
    PyObject *values = copies ? PyList_New(count) : NULL;
    /* Other threads could find the list through the collector, before its values have their bytes. */
    if (values) PyObject_GC_UnTrack(values);
    for (Py_ssize_t at = 0; values && at < count; at++) {
        PyObject *value = PyBytes_FromStringAndSize(NULL, copies[at].length);
        if (value) {
            copies[at].to = PyBytes_AsString(value);
            PyList_SetItem(values, at, value);
        } else
            Py_CLEAR(values);
    }
    if (values) {
        copy_all(copies, count);
        PyObject_GC_Track(values);
    }
    free(copies);
    PyBuffer_Release(&source), PyBuffer_Release(&addresses), PyBuffer_Release(&lengths);
    return values;
}

PyObject *scatter(PyObject *module, PyObject *arguments) {
    Py_buffer target, positions, source, addresses, lengths;
    if (!PyArg_ParseTuple(arguments, "w*y*y*y*y*", &target, &positions, &source, &addresses, &lengths)) return NULL;
    Py_ssize_t count = lengths.len / 8;
    Copy *copies = copies_from(&source, &addresses, &lengths);
    bool fits = copies && positions.len == lengths.len;
    for (Py_ssize_t at = 0; fits && at < count; at++)
        if ((fits = is_inside(number_at(&positions, at), copies[at].length, target.len)))
            copies[at].to = (char *)target.buf + number_at(&positions, at);
    if (fits)
        copy_all(copies, count);
    else if (copies)
        refuse("a piece lies outside its target");
    free(copies);
    PyBuffer_Release(&target), PyBuffer_Release(&positions), PyBuffer_Release(&source);
    PyBuffer_Release(&addresses), PyBuffer_Release(&lengths);
    return fits ? Py_NewRef(Py_None) : NULL;
}

static void release_all(Py_buffer *views, Py_ssize_t count) {
    for (Py_ssize_t at = 0; views && at < count; at++) PyBuffer_Release(&views[at]);
    free(views);
}

/* Returns a view of each buffer in a list, or NULL with an error. */
static Py_buffer *views_of(PyObject *list, Py_ssize_t count) {
    Py_buffer *views = calloc(count + 1, sizeof(Py_buffer));
    if (!views) return (Py_buffer *)PyErr_NoMemory();
    for (Py_ssize_t at = 0; at < count; at++) {
        PyObject *buffer = PyList_GetItem(list, at);
        if (!buffer || PyObject_GetBuffer(buffer, &views[at], PyBUF_SIMPLE)) {
            release_all(views, at);
            return NULL;
        }
    }
    return views;
}

PyObject *join_into(PyObject *module, PyObject *arguments) {
    Py_buffer target;
    PyObject *list;
    if (!PyArg_ParseTuple(arguments, "w*O!", &target, &PyList_Type, &list)) return NULL;
    Py_ssize_t count = PyList_Size(list), filled = 0, at = 0;
    Py_buffer *views = views_of(list, count);
    Copy *copies = views ? calloc(count + 1, sizeof(Copy)) : NULL;
    for (; copies && at < count && views[at].len <= target.len - filled; filled += views[at++].len)
        copies[at] = (Copy){(char *)target.buf + filled, views[at].buf, views[at].len};
    if (copies && at == count)
        copy_all(copies, count);
    else if (views)
        copies ? refuse("the buffers do not fit") : PyErr_NoMemory();
    free(copies);
    release_all(views, count);
    PyBuffer_Release(&target);
    return PyErr_Occurred() ? NULL : PyLong_FromSsize_t(filled);
}

/* Checksums. */

static int64_t sums_bytes(int64_t length) { return 8 * ((length + PAGE_BYTES - 1) / PAGE_BYTES); }

/* Writes the checksums of an extent's pages from `first_page` on, whose bytes are `parts`, `total` in all. */
static void sum_pages(Hash hash, const void *key, uint64_t first_page, const struct iovec *parts, size_t total, char *sums) {
    uint64_t seed = (hash(key, KEY_BYTES, 0) >> 1) + first_page;
    char joined[PAGE_BYTES];
    for (size_t used = 0, length; total; total -= length, sums += 8) {
        const char *page = joined;
        length = total < PAGE_BYTES ? total : PAGE_BYTES;
        for (size_t filled = 0, step; filled < length; filled += step, used += step) {
            while (used == parts->iov_len) parts++, used = 0;
            step = parts->iov_len - used < length - filled ? parts->iov_len - used : length - filled;
            if (step == length)
                page = (const char *)parts->iov_base + used;
            else
                memcpy(joined + filled, (const char *)parts->iov_base + used, step);
        }
        uint64_t sum = htole64(hash(page, length, seed++));
        memcpy(sums, &sum, 8);
    }
}

PyObject *checksums(PyObject *module, PyObject *arguments) {
    unsigned long long hash;
    Py_buffer keys, counts;
    PyObject *list, *result = NULL;
    if (!PyArg_ParseTuple(arguments, "Ky*y*O!", &hash, &keys, &counts, &PyList_Type, &list)) return NULL;
    Py_ssize_t extents = counts.len / 8, count = PyList_Size(list), next = 0, total = 0;
    Py_buffer *views = views_of(list, count);
    struct iovec *parts = calloc(count + 1, sizeof(struct iovec));
    struct { Py_ssize_t first, length; } *spans = calloc(extents + 1, sizeof(*spans));
    bool is_whole = views && parts && spans && keys.len == KEY_BYTES * extents;
    for (Py_ssize_t extent = 0; is_whole && extent < extents; extent++) {
        spans[extent].first = next;
        is_whole = is_inside(next, number_at(&counts, extent), count);
        for (int64_t left = number_at(&counts, extent); is_whole && left; left--, next++) {
            parts[next] = (struct iovec){views[next].buf, views[next].len};
            spans[extent].length += views[next].len;
        }
        total += sums_bytes(spans[extent].length);
    }
    if (is_whole && (result = PyBytes_FromStringAndSize(NULL, total))) {
        char *sums = PyBytes_AsString(result);
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t at = 0; at < extents; sums += sums_bytes(spans[at++].length))
            sum_pages((Hash)(uintptr_t)hash, (char *)keys.buf + KEY_BYTES * at, 0, parts + spans[at].first, spans[at].length, sums);
        Py_END_ALLOW_THREADS
    } else if (!PyErr_Occurred())
        parts && spans ? refuse("the keys, the counts and the buffers do not agree") : PyErr_NoMemory();
    free(parts), free(spans);
    release_all(views, count);
    PyBuffer_Release(&keys), PyBuffer_Release(&counts);
    return result;
}

/* Reading. */

typedef struct {
    int64_t row[ROWS];
    char *into;
    int outcome; /* 0 if it verified, -1 if it did not, or an errno */
} Piece;

typedef struct {
    int directory, count, fds[OPEN_FILES];
    int64_t generations[OPEN_FILES];
} Files;

/* Returns a segment's descriptor, or -1 with errno set. Only a few stay open. */
static int file_of(Files *files, int64_t generation) {
    for (int at = 0; at < files->count; at++)
        if (files->generations[at] == generation) return files->fds[at];
    if (files->count == OPEN_FILES) close(files->fds[--files->count]);
    char name[32];
    snprintf(name, sizeof name, "%08llx.segment", (unsigned long long)generation);
    int fd;
    while ((fd = openat(files->directory, name, O_RDONLY | O_NOFOLLOW | O_CLOEXEC)) < 0 && errno == EINTR) continue;
    if (fd >= 0) files->generations[files->count] = generation, files->fds[files->count++] = fd;
    return fd;
}

/* Puts all of the reads in flight at once, unless a few of them show that the page cache has them. */
static void start_reading(Files *files, const Piece *pieces, Py_ssize_t count) {
    bool is_cached = true;
    count = count < STRETCH ? count : STRETCH;
    for (Py_ssize_t at = 0; is_cached && at < count; at += count / PROBES + 1) {
        const int64_t *row = pieces[at].row;
        char byte;
        long middle = row[PAGES_AT] + row[PAGES_BYTES] / 2, fd = file_of(files, row[GENERATION]);
        is_cached = syscall(SYS_preadv2, fd, &(struct iovec){&byte, 1}, 1L, middle, 0L, (long)READ_WITHOUT_WAITING) >= 0;
    }
    for (Py_ssize_t at = 0; !is_cached && at < count; at++) {
        const int64_t *row = pieces[at].row;
        int fd = file_of(files, row[GENERATION]); /* the read itself meets any real error */
        bool is_near = row[SUMS_AT] < row[PAGES_AT] + row[PAGES_BYTES] + PAGE_BYTES;
        if (!is_near) posix_fadvise(fd, row[SUMS_AT], row[SUMS_BYTES], POSIX_FADV_WILLNEED);
        int64_t length = is_near ? row[SUMS_AT] + row[SUMS_BYTES] - row[PAGES_AT] : row[PAGES_BYTES];
        posix_fadvise(fd, row[PAGES_AT], length, POSIX_FADV_WILLNEED);
    }
}

static int read_exactly(int fd, const struct iovec *parts, int count, int64_t position, int64_t length) {
    ssize_t done;
    while ((done = preadv(fd, parts, count, position)) < 0 && errno == EINTR) continue;
    return done < 0 ? errno : done == length ? 0 : -1;
}

/* Returns the piece's outcome. `room` is for two pages, and twice the piece's checksums. */
static int read_piece(Hash hash, Files *files, const Piece *piece, char *room) {
    const int64_t *row = piece->row;
    char *stored = room + 2 * PAGE_BYTES, *found = stored + row[SUMS_BYTES];
    struct iovec parts[] = {
        {room, row[SKIP]},
        {piece->into, row[LENGTH]},
        {room + PAGE_BYTES, row[PAGES_BYTES] - row[SKIP] - row[LENGTH]},
        {stored, row[SUMS_BYTES]},
    };
    int fd = file_of(files, row[GENERATION]), outcome;
    if (fd < 0) return errno;
    if (row[SUMS_AT] == row[PAGES_AT] + row[PAGES_BYTES]) /* as for a whole extent */
        outcome = read_exactly(fd, parts, 4, row[PAGES_AT], row[PAGES_BYTES] + row[SUMS_BYTES]);
    else if (!(outcome = read_exactly(fd, parts, 3, row[PAGES_AT], row[PAGES_BYTES])))
        outcome = read_exactly(fd, parts + 3, 1, row[SUMS_AT], row[SUMS_BYTES]);
    if (outcome) return outcome;
    sum_pages(hash, row + KEY, row[FIRST_PAGE], parts, row[PAGES_BYTES], found);
    return memcmp(stored, found, row[SUMS_BYTES]) ? -1 : 0;
}

static bool is_sound(const int64_t *row) {
    return is_inside(row[PAGES_AT], row[PAGES_BYTES], INT64_MAX / 2) && is_inside(row[SUMS_AT], row[SUMS_BYTES], INT64_MAX / 2) &&
           is_inside(row[SKIP], row[LENGTH], row[PAGES_BYTES]) && row[SKIP] < PAGE_BYTES &&
           row[PAGES_BYTES] - row[SKIP] - row[LENGTH] < PAGE_BYTES && row[SUMS_BYTES] == sums_bytes(row[PAGES_BYTES]);
}

/* Checks the pieces that will be read, and gives each its place: in `buffer`, or else in new bytes. */
static bool place_pieces(Piece *pieces, Py_ssize_t count, const Py_buffer *buffer, const Py_buffer *addresses, PyObject *values) {
    for (Py_ssize_t at = 0; at < count; at++) {
        int64_t length = pieces[at].row[LENGTH], address = addresses->len ? number_at(addresses, at) : 0;
        if (addresses->len && !is_inside(address, length, buffer->len)) return refuse("a piece lies outside its target");
        PyObject *value = PyBytes_FromStringAndSize(NULL, addresses->len ? 0 : length);
        if (!value) return false;
        pieces[at].into = addresses->len ? (char *)buffer->buf + address : PyBytes_AsString(value);
        PyList_SetItem(values, at, value);
    }
    return true;
}

PyObject *read_pieces(PyObject *module, PyObject *arguments) {
    unsigned long long hash;
    Files files = {.count = 0};
    Py_buffer table, buffer, addresses;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(arguments, "Kiy*nw*y*", &hash, &files.directory, &table, &count, &buffer, &addresses)) return NULL;
    Py_ssize_t known = table.len / (8 * ROWS);
    int64_t most_sums = 0;
    Piece *pieces = calloc(known + 1, sizeof(Piece));
    bool is_good = pieces && is_inside(0, count, known) && (!addresses.len || addresses.len == 8 * count);
    for (Py_ssize_t at = 0; is_good && at < known; at++) {
        for (int row = 0; row < ROWS; row++) pieces[at].row[row] = number_at(&table, row * known + at);
        is_good = is_sound(pieces[at].row);
        if (pieces[at].row[SUMS_BYTES] > most_sums) most_sums = pieces[at].row[SUMS_BYTES];
    }
    char *room = is_good ? malloc(2 * (PAGE_BYTES + most_sums)) : NULL;
    PyObject *values = room ? PyList_New(count) : pieces && !is_good ? refuse("the table is not one of pieces") : PyErr_NoMemory();
    PyObject *result = NULL;
    if (values) PyObject_GC_UnTrack(values);
    if (values && place_pieces(pieces, count, &buffer, &addresses, values)) {
        Py_BEGIN_ALLOW_THREADS
        start_reading(&files, pieces, known);
        for (Py_ssize_t at = 0; at < count; at++) {
            if (at % STRETCH == 0 && at + STRETCH < known) start_reading(&files, pieces + at + STRETCH, known - at - STRETCH);
            pieces[at].outcome = read_piece((Hash)(uintptr_t)hash, &files, &pieces[at], room);
        }
        while (files.count) close(files.fds[--files.count]);
        Py_END_ALLOW_THREADS
        result = Py_NewRef(values);
        for (Py_ssize_t at = 0; result && at < count; at++) {
            if (!pieces[at].outcome) continue;
            PyObject *outcome = PyLong_FromLong(pieces[at].outcome < 0 ? 0 : pieces[at].outcome);
            if (!outcome || PyList_SetItem(values, at, outcome)) Py_CLEAR(result);
        }
    }
    if (values) PyObject_GC_Track(values);
    Py_XDECREF(values);
    free(pieces), free(room);
    PyBuffer_Release(&table), PyBuffer_Release(&buffer), PyBuffer_Release(&addresses);
    return result;
}
