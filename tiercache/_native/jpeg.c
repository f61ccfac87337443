/* Decodes a part of a JPEG, with the libjpeg-turbo that Pillow has loaded. No Python package offers that.
 *
 * The library's headers are seldom installed, so the start of its struct is declared here. That start is the same in
 * both of its binary interfaces, and the library itself checks the interface's version and the struct's size.
 */
#include "native.h"

#include <dlfcn.h>
#include <setjmp.h>

typedef struct Decoder Decoder;

typedef union {
    struct {
        void (*fail)(Decoder *);
        void (*tell)(Decoder *, int level);
    };
    char room[512];
} Errors;

struct Decoder {
    Errors *errors;
    void *memory, *progress;
    jmp_buf *escape; /* client_data */
    int is_decoder, state;
    const uint8_t **next_byte; /* the source manager, which starts with this */
    unsigned width, height;
    int channels, stored_space, space;
    unsigned scale_numerator, scale_denominator;
    double gamma;
    int options[12];
    unsigned out_width, out_height;
    int out_colours, out_channels;
    char rest[1024];
};

static struct {
    Errors *(*std_error)(Errors *);
    void (*CreateDecompress)(Decoder *, int version, size_t size);
    void (*mem_src)(Decoder *, const uint8_t *, unsigned long size);
    int (*read_header)(Decoder *, int needs_image);
    int (*has_multiple_scans)(Decoder *);
    int (*start_decompress)(Decoder *);
    void (*crop_scanline)(Decoder *, unsigned *left, unsigned *width);
    unsigned (*skip_scanlines)(Decoder *, unsigned rows);
    unsigned (*read_scanlines)(Decoder *, uint8_t **rows, unsigned most);
    void (*destroy_decompress)(Decoder *);
    int version;
    size_t size;
} jpeg;

static void fail(Decoder *decoder) { longjmp(*decoder->escape, 1); }

static void tell(Decoder *decoder, int level) {
    if (level < 0) fail(decoder); /* a warning */
}

static void prepare(Decoder *decoder, Errors *errors, jmp_buf *escape) {
    *decoder = (Decoder){.errors = jpeg.std_error(errors), .escape = escape};
    errors->fail = fail, errors->tell = tell;
}

static bool try_interface(int version, size_t size) {
    Decoder decoder;
    Errors errors;
    jmp_buf escape;
    prepare(&decoder, &errors, &escape);
    if (setjmp(escape)) return false;
    jpeg.CreateDecompress(&decoder, version, size);
    jpeg.destroy_decompress(&decoder);
    jpeg.size = size, jpeg.version = version;
    return true;
}

PyObject *find_libjpeg(PyObject *module, PyObject *path) {
    const char *name = PyBytes_AsString(path);
    if (!name) return NULL;
    void *library = jpeg.version ? NULL : dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
#define FIND(name) (jpeg.name = dlsym(library, "jpeg_" #name))
    if (library && FIND(std_error) && FIND(CreateDecompress) && FIND(mem_src) && FIND(read_header) &&
        FIND(has_multiple_scans) && FIND(start_decompress) && FIND(crop_scanline) && FIND(skip_scanlines) &&
        FIND(read_scanlines) && FIND(destroy_decompress) && !try_interface(62, 632))
        try_interface(80, 656);
    return PyBool_FromLong(jpeg.version);
}

/* Says whether the first marker in a scan, other than restarts, is the end of the image. */
static bool is_whole(const uint8_t *at, const uint8_t *end) {
    for (; end - at > 1 && (at = memchr(at, 0xFF, end - at - 1)); at++)
        if (at[1] && at[1] != 0xFF && (at[1] & 0xF8) != 0xD0) return at[1] == 0xD9;
    return false;
}

typedef struct {
    Py_buffer file, out;
    Py_ssize_t top, left;
    int shrink;
    uint8_t *row;
} Part;

static __attribute__((noinline)) bool read_part(Decoder *decoder, Part *part) {
    const uint8_t *file = part->file.buf;
    const Py_ssize_t height = part->out.shape[0], width = part->out.shape[1], channels = part->out.shape[2];
    jpeg.CreateDecompress(decoder, jpeg.version, jpeg.size);
    jpeg.mem_src(decoder, file, part->file.len);
    jpeg.read_header(decoder, true);
    /* Several scans are read before the first row. One is read only to the part's end, so its own is checked. */
    const bool is_one_scan = !jpeg.has_multiple_scans(decoder);
    if (is_one_scan && !is_whole(*decoder->next_byte, file + part->file.len)) return false;
    decoder->scale_numerator = 1, decoder->scale_denominator = part->shrink;
    jpeg.start_decompress(decoder);
    if (decoder->out_channels != channels || part->top > decoder->out_height - height ||
        part->left > decoder->out_width - width)
        return false;

    /* Colour is blended with its neighbours, which the outermost decoded columns lack. So a margin is decoded too. */
    unsigned left = 0, columns = decoder->out_width, y = 0;
    if (is_one_scan) {
        const Py_ssize_t margin = width < 8 ? 8 : 2;
        left = Py_MAX(part->left - margin, 0), columns = Py_MIN(part->left + width + margin, columns) - left;
        jpeg.crop_scanline(decoder, &left, &columns);
        y = part->top ? jpeg.skip_scanlines(decoder, part->top) : 0;
    }
    if (!(part->row = malloc((size_t)columns * channels + 64))) return false;
    for (; y < part->top + height; y++) {
        if (jpeg.read_scanlines(decoder, &part->row, 1) != 1) return false;
        if (y >= part->top)
            memcpy((uint8_t *)part->out.buf + (y - part->top) * width * channels,
                   part->row + (part->left - left) * channels, width * channels);
    }
    return true;
}

static __attribute__((noinline)) bool try_part(Decoder *decoder, Part *part) {
    Errors errors;
    jmp_buf escape;
    prepare(decoder, &errors, &escape);
    volatile bool is_read = false;
    if (!setjmp(escape)) is_read = read_part(decoder, part);
    jpeg.destroy_decompress(decoder);
    free(part->row);
    return is_read;
}

PyObject *decode_jpeg(PyObject *module, PyObject *arguments) {
    PyObject *out, *result = NULL;
    Part part = {0};
    if (!PyArg_ParseTuple(arguments, "y*Onni", &part.file, &out, &part.top, &part.left, &part.shrink)) return NULL;
    if (!PyObject_GetBuffer(out, &part.out, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE)) {
        if (jpeg.version && part.out.ndim == 3 && part.out.itemsize == 1 && part.out.len && part.top >= 0 &&
            part.left >= 0 && part.shrink > 0) {
            Decoder decoder;
            bool is_read;
            Py_BEGIN_ALLOW_THREADS
            is_read = try_part(&decoder, &part);
            Py_END_ALLOW_THREADS
            result = PyBool_FromLong(is_read);
        } else {
            PyErr_SetString(PyExc_ValueError, "there is no libjpeg, or this is no part of an image");
        }
    }
    PyBuffer_Release(&part.file), PyBuffer_Release(&part.out);
    return result;
}
