/* The caps that the element takes, and their names in inferd. */
#include <gst/allocators/allocators.h>

#include "inferd.h"

/* A converter before the element prefers the earlier ones. Alpha is not looked at. */
static const struct {
    GstVideoFormat format;
    const char *name;
} FORMATS[] = {
    {GST_VIDEO_FORMAT_NV12, "nv12"}, {GST_VIDEO_FORMAT_NV21, "nv21"},
    {GST_VIDEO_FORMAT_I420, "i420"}, {GST_VIDEO_FORMAT_YUY2, "yuyv"},
    {GST_VIDEO_FORMAT_UYVY, "uyvy"}, {GST_VIDEO_FORMAT_RGB, "rgb"},
    {GST_VIDEO_FORMAT_BGR, "bgr"},   {GST_VIDEO_FORMAT_RGBx, "rgbx"},
    {GST_VIDEO_FORMAT_BGRx, "bgrx"}, {GST_VIDEO_FORMAT_xRGB, "xrgb"},
    {GST_VIDEO_FORMAT_xBGR, "xbgr"}, {GST_VIDEO_FORMAT_RGBA, "rgbx"},
    {GST_VIDEO_FORMAT_BGRA, "bgrx"}, {GST_VIDEO_FORMAT_ARGB, "xrgb"},
    {GST_VIDEO_FORMAT_ABGR, "xbgr"}, {GST_VIDEO_FORMAT_GRAY8, "grey"},
};

#if GST_CHECK_VERSION(1, 24, 0)
/* Before 1.24, caps for DMA-BUFs do not say whether the pixels lie in rows or in a GPU's tiles. */
static GstCaps *linear_dma_buf_caps(void)
{
    const guint64 linear = 0; /* DRM_FORMAT_MOD_LINEAR */
    GValue names = G_VALUE_INIT;
    g_value_init(&names, GST_TYPE_LIST);
    for (size_t i = 0; i < G_N_ELEMENTS(FORMATS); i++) {
        guint32 fourcc = gst_video_dma_drm_fourcc_from_format(FORMATS[i].format);
        if (fourcc) {
            GValue name = G_VALUE_INIT;
            g_value_init(&name, G_TYPE_STRING);
            g_value_take_string(&name, gst_video_dma_drm_fourcc_to_string(fourcc, linear));
            gst_value_list_append_and_take_value(&names, &name);
        }
    }
    GstCaps *caps = gst_caps_from_string(GST_VIDEO_DMA_DRM_CAPS_MAKE);
    gst_structure_take_value(gst_caps_get_structure(caps, 0), "drm-format", &names);
    return caps;
}
#endif

GstCaps *inferd_caps_new(void)
{
    GstVideoFormat formats[G_N_ELEMENTS(FORMATS)];
    for (size_t i = 0; i < G_N_ELEMENTS(FORMATS); i++)
        formats[i] = FORMATS[i].format;
    GstCaps *caps = gst_video_make_raw_caps(formats, G_N_ELEMENTS(formats));
#if GST_CHECK_VERSION(1, 24, 0)
    gst_caps_append(caps, linear_dma_buf_caps());
#endif
    return caps;
}

gboolean inferd_caps_parse(GstVideoInfo *dst, const GstCaps *caps)
{
#if GST_CHECK_VERSION(1, 24, 0)
    GstVideoInfoDmaDrm drm;
    if (gst_video_is_dma_drm_caps(caps))
        return gst_video_info_dma_drm_from_caps(&drm, caps) &&
               gst_video_info_dma_drm_to_video_info(&drm, dst);
#endif
    return gst_video_info_from_caps(dst, caps);
}

/* The matrices of the FCC and of SMPTE 240M are within 0.015 of those that stand in for them. */
static const char *matrix_of(const GstVideoInfo *info)
{
    switch (info->colorimetry.matrix) {
    case GST_VIDEO_COLOR_MATRIX_BT601:
    case GST_VIDEO_COLOR_MATRIX_FCC:
        return "bt601";
    case GST_VIDEO_COLOR_MATRIX_BT709:
    case GST_VIDEO_COLOR_MATRIX_SMPTE240M:
        return "bt709";
    case GST_VIDEO_COLOR_MATRIX_BT2020:
        return "bt2020";
    default:
        return NULL;
    }
}

aie_frame inferd_describe(const GstVideoInfo *info)
{
    aie_frame frame = {.width = info->width, .height = info->height};
    for (size_t i = 0; i < G_N_ELEMENTS(FORMATS); i++)
        if (FORMATS[i].format == GST_VIDEO_INFO_FORMAT(info))
            frame.format = FORMATS[i].name;
    if (GST_VIDEO_INFO_IS_YUV(info)) {
        frame.matrix = matrix_of(info);
        frame.full_range = info->colorimetry.range == GST_VIDEO_COLOR_RANGE_0_255;
    }
    return frame;
}
