/* Frames in and detections out. The engine "things" finds the same two things in any picture. */
#include "rig.h"

#include <aie_vision.h>

static char pixels[160 * 96];

static bool is_at(aie_box box, double left, double top, double right, double bottom)
{
    return fabs(box.left - left) + fabs(box.top - top) + fabs(box.right - right) +
               fabs(box.bottom - bottom) <
           0.01;
}

static aie_session *begin_detecting(void)
{
    aie_session *session;
    aie_session_config config = {.engine = "things", .on_result = on_result};
    begin_with((aie_client_config){0});
    OK(aie_client_prepare(&session, client, &config, NULL));
    return session;
}

static aie_frame padded_frame(void)
{
    return (aie_frame){aie_bytes(pixels, sizeof pixels),
                       "i420",
                       128,
                       64,
                       .stride = 140,
                       .uv_offset = 160 * 64,
                       .uv_stride = 72,
                       .v_offset = 160 * 80,
                       .matrix = "bt709",
                       .full_range = true};
}

CASE(a_frame_gives_detections_that_outlive_the_client)
{
    aie_session *session = begin_detecting();
    aie_frame frame = padded_frame();
    aie_detections whole, part;
    OK(aie_detect(&whole, session, &frame, 0));
    frame.roi = (aie_box){64, 32, 128, 64};
    OK(aie_detect(&part, session, &frame, 0));
    ask_python("buffers 0 0");
    end();
    CHECK(whole.count == 2 && !strcmp(whole.items[0].label, "cat") && whole.items[0].class_id == 1);
    CHECK(!strcmp(whole.items[1].label, "dog") && fabs(whole.items[1].score - 0.6) < 1e-6);
    CHECK(is_at(whole.items[0].box, 32, 8, 64, 40) && is_at(part.items[0].box, 80, 36, 96, 52));
    aie_detections_free(&whole);
    aie_detections_free(&whole);
    aie_detections_free(&part);
}

CASE(its_halves_go_around_a_call_that_does_not_wait)
{
    aie_session *session = begin_detecting();
    for (size_t count = 0; count < 2; count++) {
        aie_frame frame = padded_frame();
        aie_value keywords[] = {{AIE_TEXT, .bytes = *TEXT("threshold")},
                                {AIE_REAL, .real = count ? 0.7 : 0.95}};
        aie_data request;
        aie_detections found;
        struct ending ending = {0};
        OK(aie_encode_frame(&request, client, &frame,
                            &(aie_value){AIE_MAP, .list = {keywords, 2}}));
        OK(aie_client_process(NULL, session, &request, 0, 0, &ending));
        UNTIL(ending.count);
        OK(aie_decode_detections(&found, &ending.output));
        CHECK(found.count == count);
        aie_detections_free(&found);
    }
    end();
}

CASE(a_wrong_frame_or_engine_is_named)
{
    aie_session *session = begin_detecting();
    aie_frame frame = padded_frame();
    aie_detections found;
    aie_data request;
    FAILS(AIE_INVALID_PARAM, "object-detection", aie_detect(&found, prepare("mixed"), &frame, 0));
    FAILS(AIE_INVALID_PARAM, "question",
          aie_encode_frame(&request, client, &frame, &(aie_value){0}));
    frame.stride = 100;
    FAILS(AIE_INVALID_PARAM, "stride", aie_detect(&found, session, &frame, 0));
    frame.format = "jpeg";
    FAILS(AIE_INVALID_PARAM, "format", aie_detect(&found, session, &frame, 0));
    frame.format = NULL;
    FAILS(AIE_NULL_PARAM, "format", aie_detect(&found, session, &frame, 0));
    CHECK(!found.items && !found.count);
    end();
}
