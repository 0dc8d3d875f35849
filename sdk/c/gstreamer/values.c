/* libaie's values, from GStreamer's and to JSON. */
#include <math.h>
#include <string.h>

#include "inferd.h"

static aie_value text_of(const char *text)
{
    return (aie_value){.kind = AIE_TEXT, .bytes = aie_bytes(text, strlen(text))};
}

static aie_value *add_items(aie_value *dst, aie_kind kind, guint count, GPtrArray *memory)
{
    aie_value *items = g_new0(aie_value, count);
    g_ptr_array_add(memory, items);
    *dst = (aie_value){.kind = kind, .list = {items, count}};
    return items;
}

static gboolean value_of(aie_value *dst, const GValue *value, GPtrArray *memory)
{
    gboolean is_list = GST_VALUE_HOLDS_LIST(value);
    if (is_list || GST_VALUE_HOLDS_ARRAY(value)) {
        guint count = (is_list ? gst_value_list_get_size : gst_value_array_get_size)(value);
        aie_value *items = add_items(dst, AIE_LIST, count, memory);
        for (guint i = 0; i < count; i++)
            if (!value_of(
                    &items[i],
                    (is_list ? gst_value_list_get_value : gst_value_array_get_value)(value, i),
                    memory))
                return FALSE;
    } else if (G_VALUE_HOLDS_BOOLEAN(value)) {
        *dst = (aie_value){.kind = AIE_BOOLEAN, .boolean = g_value_get_boolean(value)};
    } else if (G_VALUE_HOLDS_INT(value)) {
        *dst = (aie_value){.kind = AIE_INTEGER, .integer = g_value_get_int(value)};
    } else if (G_VALUE_HOLDS_DOUBLE(value)) {
        *dst = (aie_value){.kind = AIE_REAL, .real = g_value_get_double(value)};
    } else if (G_VALUE_HOLDS_STRING(value) && g_value_get_string(value)) {
        *dst = text_of(g_value_get_string(value));
    } else {
        return FALSE;
    }
    return TRUE;
}

const char *inferd_map_of(aie_value *dst, const GstStructure *structure, GPtrArray *memory)
{
    guint count = (guint)gst_structure_n_fields(structure);
    aie_value *items = add_items(dst, AIE_MAP, 2 * count, memory);
    for (guint i = 0; i < count; i++) {
        const char *name = gst_structure_nth_field_name(structure, i);
        items[2 * i] = text_of(name);
        if (!value_of(&items[2 * i + 1], gst_structure_get_value(structure, name), memory))
            return name;
    }
    return NULL;
}

/* Gives AIE_NIL for a type that is no boolean, integer or float of C. */
static aie_value item_of(const aie_tensor *tensor, size_t index)
{
#define ITEM(dtype, type, its_kind, field)                                                         \
    case dtype:                                                                                    \
        return (aie_value)                                                                         \
        {                                                                                          \
            .kind = its_kind, .field = ((const type *)tensor->data.data)[index]                    \
        }
    switch (tensor->dtype) {
        ITEM(AIE_BOOL, uint8_t, AIE_BOOLEAN, boolean);
        ITEM(AIE_INT8, int8_t, AIE_INTEGER, integer);
        ITEM(AIE_INT16, int16_t, AIE_INTEGER, integer);
        ITEM(AIE_INT32, int32_t, AIE_INTEGER, integer);
        ITEM(AIE_INT64, int64_t, AIE_INTEGER, integer);
        ITEM(AIE_UINT8, uint8_t, AIE_INTEGER, integer);
        ITEM(AIE_UINT16, uint16_t, AIE_INTEGER, integer);
        ITEM(AIE_UINT32, uint32_t, AIE_INTEGER, integer);
        ITEM(AIE_FLOAT32, float, AIE_REAL, real);
        ITEM(AIE_FLOAT64, double, AIE_REAL, real);
    default:
        return (aie_value){.kind = AIE_NIL};
    }
#undef ITEM
}

gboolean inferd_number(double *dst, const aie_value *value)
{
    if (!value)
        return FALSE;
    gboolean is_scalar = value->kind == AIE_TENSOR && !value->tensor.rank;
    aie_value plain = is_scalar ? item_of(&value->tensor, 0) : *value;
    if (plain.kind != AIE_INTEGER && (plain.kind != AIE_REAL || !isfinite(plain.real)))
        return FALSE;
    *dst = plain.kind == AIE_REAL ? plain.real : (double)plain.integer;
    return TRUE;
}

gboolean inferd_numbers(double *dst, size_t count, const aie_value *value)
{
    gboolean is_list = value && value->kind == AIE_LIST && value->list.count == count;
    gboolean is_array = value && value->kind == AIE_TENSOR && value->tensor.rank == 1 &&
                        (size_t)value->tensor.shape[0] == count;
    gboolean read = is_list || is_array;
    for (size_t i = 0; read && i < count; i++) {
        aie_value item = is_list ? value->list.items[i] : item_of(&value->tensor, i);
        read = inferd_number(&dst[i], &item);
    }
    return read;
}

static void append_text(GString *json, const char *text, size_t length)
{
    g_string_append_c(json, '"');
    for (size_t i = 0; i < length; i++) {
        if ((guchar)text[i] < ' ')
            g_string_append_printf(json, "\\u%04x", (guint)text[i]);
        else if (text[i] == '"' || text[i] == '\\')
            g_string_append_printf(json, "\\%c", text[i]);
        else
            g_string_append_c(json, text[i]);
    }
    g_string_append_c(json, '"');
}

/* The digits give the same double again, in any locale. */
static void append_real(GString *json, double real)
{
    char digits[G_ASCII_DTOSTR_BUF_SIZE];
    g_string_append(json, isfinite(real) ? g_ascii_dtostr(digits, sizeof digits, real) : "null");
    if (isfinite(real) && !strpbrk(digits, ".e"))
        g_string_append(json, ".0");
}

static gboolean append_rows(GString *json, const aie_tensor *tensor, int axis, size_t *next)
{
    if (axis == tensor->rank) {
        aie_value item = item_of(tensor, (*next)++);
        return item.kind != AIE_NIL && inferd_append_json(json, &item);
    }
    g_string_append_c(json, '[');
    for (int64_t i = 0; i < tensor->shape[axis]; i++) {
        g_string_append(json, i ? "," : "");
        if (!append_rows(json, tensor, axis + 1, next))
            return FALSE;
    }
    g_string_append_c(json, ']');
    return TRUE;
}

static gboolean append_items(GString *json, const aie_value *value)
{
    gboolean is_map = value->kind == AIE_MAP;
    g_string_append_c(json, is_map ? '{' : '[');
    for (size_t i = 0; i < value->list.count; i++) {
        const aie_value *item = &value->list.items[i];
        gboolean is_key = is_map && i % 2 == 0;
        g_string_append(json, !i ? "" : is_map && !is_key ? ":" : ",");
        if (is_key && item->kind == AIE_INTEGER)
            g_string_append_printf(json, "\"%" G_GINT64_FORMAT "\"", item->integer);
        else if ((is_key && item->kind != AIE_TEXT) || !inferd_append_json(json, item))
            return FALSE;
    }
    g_string_append_c(json, is_map ? '}' : ']');
    return TRUE;
}

/* As in `inferd run --json`, NaN and infinities are null, and bytes are in base64. */
gboolean inferd_append_json(GString *json, const aie_value *value)
{
    switch (value->kind) {
    case AIE_NIL:
        g_string_append(json, "null");
        break;
    case AIE_BOOLEAN:
        g_string_append(json, value->boolean ? "true" : "false");
        break;
    case AIE_INTEGER:
        g_string_append_printf(json, "%" G_GINT64_FORMAT, value->integer);
        break;
    case AIE_REAL:
        append_real(json, value->real);
        break;
    case AIE_TEXT:
        append_text(json, value->bytes.data, value->bytes.length);
        break;
    case AIE_BYTES:
    case AIE_BUFFER: {
        g_autofree char *text = g_base64_encode(value->bytes.data, value->bytes.length);
        append_text(json, text, strlen(text));
        break;
    }
    case AIE_TENSOR:
        return append_rows(json, &value->tensor, 0, &(size_t){0});
    case AIE_LIST:
    case AIE_MAP:
        return append_items(json, value);
    }
    return TRUE;
}
