/* A plugin's answer as JSON and as metadata. It is read once, and may go on several frames. */
#include <math.h>
#include <string.h>

#include "inferd.h"

static int pixel(double position, int limit)
{
    return (int)lround(CLAMP(position, 0, limit));
}

static GstStructure *details_of(const InferdItem *item, const aie_value *map, guint64 frame)
{
    g_autoptr(GString) json = g_string_new(NULL);
    inferd_append_json(json, map);
    return gst_structure_new("detection", "confidence", G_TYPE_DOUBLE, (double)item->score,
                             "class-id", G_TYPE_INT, item->class_id, "frame", G_TYPE_UINT64, frame,
                             "json", G_TYPE_STRING, json->str, NULL);
}

/* An item needs a label or a box. One that has only a box is named after its list. */
static void add_item(InferdResult *result, const char *list, const aie_value *map)
{
    const aie_value *label = aie_map_get(map, "label");
    double box[4], score = -1, class_id = -1;
    gboolean has_label = label && label->kind == AIE_TEXT;
    gboolean has_box = inferd_numbers(box, 4, aie_map_get(map, "box"));
    if (!has_label && !has_box)
        return;
    inferd_number(&score, aie_map_get(map, "score"));
    inferd_number(&class_id, aie_map_get(map, "class_id"));
    InferdItem item = {.label = g_quark_from_string(has_label ? label->bytes.data : list),
                       .score = (float)score,
                       .class_id = (int)CLAMP(class_id, -1, G_MAXINT)};
    if (has_box) {
        item.box.x = pixel(box[0], result->width);
        item.box.y = pixel(box[1], result->height);
        item.box.w = pixel(MAX(box[0], box[2]), result->width) - item.box.x;
        item.box.h = pixel(MAX(box[1], box[3]), result->height) - item.box.y;
        item.details = details_of(&item, map, result->frame);
    }
    g_array_append_val(result->items, item);
}

static void add_items(InferdResult *result, aie_list fields)
{
    for (size_t i = 0; i < fields.count; i += 2) {
        const aie_value *key = &fields.items[i], *list = key + 1;
        if (key->kind == AIE_TEXT && list->kind == AIE_LIST)
            for (size_t j = 0; j < list->list.count; j++)
                add_item(result, key->bytes.data, &list->list.items[j]);
    }
}

#if defined(HAVE_ANALYTICS) && GST_CHECK_VERSION(1, 26, 0)
static GstBuffer *mask_of(const aie_value *value)
{
    const aie_tensor *mask = &value->tensor;
    if (value->kind != AIE_TENSOR || mask->rank != 2 || !mask->data.length ||
        mask->data.length > G_MAXINT || (mask->dtype != AIE_UINT8 && mask->dtype != AIE_UINT16))
        return NULL;
    GstBuffer *buffer = gst_buffer_new_memdup(mask->data.data, mask->data.length);
    GstVideoFormat format =
        mask->dtype == AIE_UINT8 ? GST_VIDEO_FORMAT_GRAY8 : GST_VIDEO_FORMAT_GRAY16_LE;
    guint height = (guint)mask->shape[0], width = (guint)mask->shape[1];
    gsize offsets[GST_VIDEO_MAX_PLANES] = {0};
    gint strides[GST_VIDEO_MAX_PLANES] = {(gint)(width * mask->item_size)};
    gst_buffer_add_video_meta_full(buffer, 0, format, width, height, 1, offsets, strides);
    return buffer;
}
#else
static GstBuffer *mask_of(G_GNUC_UNUSED const aie_value *value)
{
    return NULL; /* this GStreamer has no metadata for it */
}
#endif

/* Prints the map with "input" as its first key. */
static char *json_of(aie_list fields, const char *input)
{
    g_autofree aie_value *all = g_new(aie_value, 2 + fields.count);
    all[0] = (aie_value){.kind = AIE_TEXT, .bytes = aie_bytes("input", strlen("input"))};
    all[1] = (aie_value){.kind = AIE_TEXT, .bytes = aie_bytes(input, strlen(input))};
    for (size_t i = 0; i < fields.count; i++)
        all[2 + i] = fields.items[i];
    GString *json = g_string_new(NULL);
    aie_value map = {.kind = AIE_MAP, .list = {all, 2 + fields.count}};
    return g_string_free(json, !inferd_append_json(json, &map));
}

InferdResult *inferd_result_new(const char **error, const aie_data *output,
                                const InferdFrame *frame, const char *input)
{
    aie_values values;
    InferdResult *result = NULL;
    char *json;
    if (aie_decode(&values, output)) {
        *error = aie_last_error();
    } else if (!values.count || values.items[0].kind != AIE_MAP) {
        *error = "its plugin does not answer a frame with a map, as a vision plugin does";
    } else if (!(json = json_of(values.items[0].list, input))) {
        *error = "its answer has a key, or a type of array, that the element cannot write as JSON";
    } else {
        result = g_atomic_rc_box_new(InferdResult);
        *result = (InferdResult){.frame = frame->number,
                                 .arrival = frame->arrival,
                                 .width = frame->info.width,
                                 .height = frame->info.height,
                                 .json = json,
                                 .items = g_array_new(FALSE, FALSE, sizeof(InferdItem)),
                                 .mask = values.count > 1 ? mask_of(&values.items[1]) : NULL};
        add_items(result, values.items[0].list);
    }
    aie_values_free(&values);
    return result;
}

static void clear(gpointer box)
{
    InferdResult *result = box;
    for (guint i = 0; i < result->items->len; i++)
        gst_clear_structure(&g_array_index(result->items, InferdItem, i).details);
    g_array_unref(result->items);
    g_free(result->json);
    gst_clear_buffer(&result->mask);
}

void inferd_result_release(InferdResult *result)
{
    if (result)
        g_atomic_rc_box_release_full(result, clear);
}

void inferd_result_attach(const InferdResult *result, GstBuffer *buffer)
{
    for (guint i = 0; i < result->items->len; i++) {
        const InferdItem *item = &g_array_index(result->items, InferdItem, i);
        if (!item->details)
            continue;
        GstVideoRegionOfInterestMeta *region = gst_buffer_add_video_region_of_interest_meta_id(
            buffer, item->label, (guint)item->box.x, (guint)item->box.y, (guint)item->box.w,
            (guint)item->box.h);
        gst_video_region_of_interest_meta_add_param(region, gst_structure_copy(item->details));
    }
#ifdef HAVE_ANALYTICS
    inferd_attach_analytics(result, buffer);
#endif
}
