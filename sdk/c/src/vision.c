/* Frames in and detections out. The worker checks a frame's form, so nothing here knows formats. */
#include "aie_vision.h"
#include "client.h"

enum { FRAME_FIELDS = 10 };

static aie_value text(const char *text)
{
    return (aie_value){.kind = AIE_TEXT, .bytes = aie_bytes(text, strlen(text))};
}

static aie_value integer(int64_t integer)
{
    return (aie_value){.kind = AIE_INTEGER, .integer = integer};
}

static aie_value real(double real)
{
    return (aie_value){.kind = AIE_REAL, .real = real};
}

static void put(aie_value **end, const char *key, aie_value value)
{
    *(*end)++ = text(key);
    *(*end)++ = value;
}

static void put_size(aie_value **end, const char *key, size_t size)
{
    if (size)
        put(end, key, integer((int64_t)size));
}

int aie_encode_frame(aie_data *dst, aie_client *client, const aie_frame *frame,
                     const aie_value *question)
{
    REQUIRE(dst);
    *dst = (aie_data){0};
    REQUIRE(frame);
    REQUIRE(frame->format);
    if (question && (question->kind != AIE_MAP || (question->list.count && !question->list.items)))
        return aie__fail(AIE_INVALID_PARAM, "`question` is not an AIE_MAP");
    size_t more = question ? question->list.count : 0;
    aie_value *fields = calloc(2 * FRAME_FIELDS + more, sizeof *fields), *end = fields;
    if (!fields)
        return aie__no_memory();
    put(&end, "format", text(frame->format));
    put(&end, "width", integer(frame->width));
    put(&end, "height", integer(frame->height));
    put_size(&end, "stride", frame->stride);
    put_size(&end, "uv_offset", frame->uv_offset);
    put_size(&end, "uv_stride", frame->uv_stride);
    put_size(&end, "v_offset", frame->v_offset);
    if (frame->matrix)
        put(&end, "matrix", text(frame->matrix));
    put(&end, "full_range", (aie_value){.kind = AIE_BOOLEAN, .boolean = frame->full_range});
    aie_box roi = frame->roi;
    aie_value edges[] = {real(roi.left), real(roi.top), real(roi.right), real(roi.bottom)};
    if (roi.left != 0 || roi.top != 0 || roi.right != 0 || roi.bottom != 0)
        put(&end, "roi", (aie_value){.kind = AIE_LIST, .list = {edges, 4}});
    for (size_t i = 0; i < more; i++)
        *end++ = question->list.items[i];

    int64_t length = (int64_t)frame->data.length;
    aie_value values[] = {
        {.kind = AIE_TENSOR, .tensor = {AIE_UINT8, 1, &length, frame->data, 0}},
        {.kind = AIE_MAP, .list = {fields, (size_t)(end - fields)}},
    };
    int code = aie_encode(dst, client, values, 2);
    free(fields);
    return code;
}

static bool read_number(double *dst, const aie_value *value)
{
    if (value->kind != AIE_REAL && value->kind != AIE_INTEGER)
        return false;
    *dst = value->kind == AIE_REAL ? value->real : (double)value->integer;
    return true;
}

static const aie_value *four_items(const aie_value *value)
{
    return value->kind == AIE_LIST && value->list.count == 4 ? value->list.items : NULL;
}

/* A row is [label, score, class_id, [left, top, right, bottom]]. */
static bool read_detection(aie_detection *dst, const aie_value *value)
{
    const aie_value *row = four_items(value), *box = row ? four_items(&row[3]) : NULL;
    if (!box || row[0].kind != AIE_TEXT || row[2].kind != AIE_INTEGER)
        return false;
    dst->label = row[0].bytes.data;
    dst->class_id = row[2].integer;
    return read_number(&dst->score, &row[1]) && read_number(&dst->box.left, &box[0]) &&
           read_number(&dst->box.top, &box[1]) && read_number(&dst->box.right, &box[2]) &&
           read_number(&dst->box.bottom, &box[3]);
}

static int no_detections(void)
{
    return aie__fail(AIE_INVALID_PARAM, "the result is not a list of detections; the engine's "
                                        "plugin must be object-detection");
}

/* The labels follow the structs in one allocation. */
static int copy_detections(aie_detections *dst, const aie_values *values)
{
    if (values->count != 1 || values->items->kind != AIE_LIST)
        return no_detections();
    aie_list rows = values->items->list;
    size_t size = rows.count * sizeof *dst->items;
    for (size_t i = 0; i < rows.count; i++) {
        aie_detection each;
        if (!read_detection(&each, &rows.items[i]))
            return no_detections();
        size += strlen(each.label) + 1;
    }
    if (!rows.count)
        return AIE_SUCCESS;
    aie_detection *items = malloc(size);
    if (!items)
        return aie__no_memory();
    char *labels = (char *)(items + rows.count);
    for (size_t i = 0; i < rows.count; i++) {
        read_detection(&items[i], &rows.items[i]);
        items[i].label = strcpy(labels, items[i].label);
        labels += strlen(labels) + 1;
    }
    *dst = (aie_detections){items, rows.count};
    return AIE_SUCCESS;
}

int aie_decode_detections(aie_detections *dst, const aie_data *src)
{
    aie_values values;
    REQUIRE(dst);
    *dst = (aie_detections){0};
    TRY(aie_decode(&values, src));
    int code = copy_detections(dst, &values);
    aie_values_free(&values);
    return code;
}

int aie_detect(aie_detections *dst, aie_session *session, const aie_frame *frame, double timeout)
{
    aie_data request, result;
    REQUIRE(dst);
    *dst = (aie_detections){0};
    REQUIRE(session);
    TRY(aie_encode_frame(&request, session->client, frame, NULL));
    int code = aie_client_process_sync(&result, session, &request, 0, timeout);
    aie_free(session->client, &request);
    TRY(code);
    code = aie_decode_detections(dst, &result);
    aie_free(session->client, &result);
    return code;
}

void aie_detections_free(aie_detections *detections)
{
    if (detections) {
        free(detections->items);
        *detections = (aie_detections){0};
    }
}
