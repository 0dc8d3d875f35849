/* A result as the metadata that GStreamer's trackers and overlays read, from 1.24 on. */
#include <gst/analytics/analytics.h>

#include "inferd.h"

void inferd_attach_analytics(const InferdResult *result, GstBuffer *buffer)
{
    GstAnalyticsRelationMeta *meta = gst_buffer_get_analytics_relation_meta(buffer);
    meta = meta ? meta : gst_buffer_add_analytics_relation_meta(buffer);

    /* The items without a box are the classes of the whole frame, or those of its mask. */
    guint most = result->items->len, count = 0;
    g_autofree GQuark *labels = g_new(GQuark, most);
    g_autofree gfloat *scores = g_new(gfloat, most);
    g_autofree guint *ids = g_new(guint, most);
    for (guint i = 0; i < most; i++) {
        const InferdItem *item = &g_array_index(result->items, InferdItem, i);
        GstAnalyticsODMtd thing;
        if (item->details) {
            gst_analytics_relation_meta_add_od_mtd(meta, item->label, item->box.x, item->box.y,
                                                   item->box.w, item->box.h, item->score, &thing);
        } else {
            labels[count] = item->label;
            scores[count] = item->score;
            ids[count++] = (guint)item->class_id;
        }
    }
    GstAnalyticsClsMtd classes;
    if (!count || !gst_analytics_relation_meta_add_cls_mtd(meta, count, scores, labels, &classes))
        return;

#if GST_CHECK_VERSION(1, 26, 0)
    GstAnalyticsSegmentationMtd segments;
    if (result->mask &&
        gst_analytics_relation_meta_add_segmentation_mtd(
            meta, gst_buffer_ref(result->mask), GST_SEGMENTATION_TYPE_SEMANTIC, count, ids, 0, 0,
            (guint)result->width, (guint)result->height, &segments))
        gst_analytics_relation_meta_set_relation(
            meta, GST_ANALYTICS_REL_TYPE_RELATE_TO | GST_ANALYTICS_REL_TYPE_N_TO_N, segments.id,
            classes.id);
#endif
}
