/* What encoding and decoding share. docs/protocol.md has the format. */
#ifndef AIE_CODEC_H
#define AIE_CODEC_H

#include "scan.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are written little-endian");

#define CODEC_MAGIC "IFD1"

enum {
    CODEC_PREFIX = 8,
    ALIGNMENT = 64,
    MAX_INLINE = 4096,
    MAX_RANK = 32,
    MAX_DEPTH = 30,       /* msgpack-c stops at 32 levels */
    MAX_HEADER = 1 << 20, /* a decoded value takes up to a hundred times its bytes */
};

enum extension {
    EXT_ARRAY = 1,
    EXT_SCALAR,
    EXT_BUFFER,
    EXT_BYTES,
    EXT_TEXT,
    EXT_SHARED_ARRAY,
    EXT_SHARED_BUFFER,
};

struct dtype {
    const char *name; /* numpy's */
    char letter;
    size_t size; /* of an item, or of a character */
};

enum { DTYPES = AIE_UTF32 + 1 };
extern const struct dtype aie__dtypes[DTYPES];

static inline bool is_string(aie_dtype dtype)
{
    return dtype == AIE_CHARS || dtype == AIE_UTF32;
}

static inline size_t round_up(size_t size, size_t unit)
{
    return (size + unit - 1) / unit * unit;
}

/* The bytes of a tensor's items. */
int aie__tensor_size(size_t *size, const int64_t *shape, int rank, size_t item_size);
int aie__check_header(size_t size);
int aie__too_deep(void);

/* Values that are described and not yet written. `share` may take over a tensor or buffer. */
struct encoding {
    int (*share)(bool *shared, void *context, const aie_data *data);
    void *context;
    msgpack_sbuffer header;
    msgpack_sbuffer blobs; /* of aie_data */
    size_t size;
};

/* Whatever this returns, `aie__encoding_free` follows. */
int aie__encoding_plan(struct encoding *encoding, const aie_value *values, size_t count);
void aie__encoding_write(void *dst, const struct encoding *encoding);
void aie__encoding_free(struct encoding *encoding);

#endif
