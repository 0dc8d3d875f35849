/* Streams the letters of its input. A '!' fails, and a '?' waits for a cancel. */
#include <aie_plugin.h>
#include <sched.h>
#include <stdlib.h>

static char begun, closed, cancels;

static int next_letter(aie_response *response, const aie_request *request,
                       aie_plugin_stream *stream)
{
    if (!stream->state) {
        stream->state = malloc(1);
        begun++;
    }
    if ((stream->ended = stream->index == request->msg.length))
        return AIE_SUCCESS;
    const char *letter = (const char *)request->msg.data + stream->index;
    if (*letter == '!')
        return aie_response_fail(response, 7, "no shouting");
    while (*letter == '?' && !aie_response_cancelled(response))
        sched_yield();
    cancels += *letter == '?';
    return aie_response_copy(response, letter, 1);
}

static void close_stream(const aie_request *request, aie_plugin_stream *stream)
{
    closed += request->msg.data && stream->state;
    free(stream->state);
}

static int count(aie_response *response, const aie_request *request)
{
    (void)request;
    return aie_response_copy(response, (char[]){begun, closed, cancels}, 3);
}

static const aie_plugin plugin = {
    .stream_process = next_letter, .stream_close = close_stream, .get_option = count};
PLUGIN_INTERFACE_IMPL(NAME, plugin);
