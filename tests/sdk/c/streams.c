/* Streams. The input says how long each chunk is, and the operation how many there are. */
#include "rig.h"

static aie_session *session;
static uint64_t request;
static uint32_t chunks, cancel_at, release_at, starve_at;
static bool starving;

/* test_client.py links this in the place of the library's realloc. */
void *__real_realloc(void *old, size_t size);
void *__wrap_realloc(void *old, size_t size)
{
    bool fails = starving;
    starving = false;
    return fails ? NULL : __real_realloc(old, size);
}

/* Fills the client's table of buffers, which then cannot grow for the chunk after this one. */
static void starve(aie_result *chunk)
{
    chunk->output = (aie_data){0};
    starving = true;
    while (!aie_alloc(&(aie_data){0}, client, 1))
        continue;
    starving = true;
}

static void on_chunk(aie_result *chunk, void *user)
{
    CHECK(!user && chunk->request == request && !((struct ending *)chunk->tag)->count);
    CHECK(!chunk->code && !memcmp(chunk->output.data, &chunks, sizeof chunks));
    if (++chunks == cancel_at)
        OK(aie_client_cancel(session, request));
    else if (chunks == release_at)
        OK(aie_client_release_sync(session, NULL, 0));
    else if (chunks == starve_at)
        starve(chunk);
}

static int run(const char *size, int count)
{
    struct ending ending = {0};
    chunks = 0;
    OK(aie_client_stream(&request, session, TEXT(size), count, 0, on_chunk, &ending));
    UNTIL(ending.count);
    CHECK(!ending.output.length);
    OK(aie_free(client, &ending.output));
    return ending.code;
}

CASE(chunks_come_in_order_however_many_and_large)
{
    session = begin("stateless");
    CHECK(run("4", 1000) == AIE_SUCCESS && chunks == 1000);
    CHECK(run("4096", 200) == AIE_SUCCESS && chunks == 200);
    CHECK(run("1500000", 10) == AIE_SUCCESS && chunks == 10);
    CHECK(run("no size", 1) == AIE_ALGORITHM_PROCESS_ERROR && !chunks);
    end();
}

CASE(no_chunk_follows_a_cancel)
{
    session = begin("stateless");
    cancel_at = 100;
    CHECK(run("5000", 0) == AIE_CANCELLED && chunks == 100);
    CHECK(run("4", 3) == AIE_SUCCESS && chunks == 3);
    end();
}

CASE(a_stream_that_is_cancelled_unread_never_passes_for_whole)
{
    struct ending ending = {0};
    session = begin("stateless");
    OK(aie_client_stream(&request, session, TEXT("4"), 3, 0, on_chunk, &ending));
    OK(aie_client_reset_sync(session, 0)); /* which waits for it, and runs no callback */
    OK(aie_client_cancel(session, request));
    UNTIL(ending.count);
    CHECK(ending.code == AIE_CANCELLED && !chunks);
    end();
}

CASE(a_chunks_callback_may_release_its_session)
{
    session = begin("stateless");
    release_at = 5;
    CHECK(run("5000", 0) == AIE_SERVER_NOT_INIT && chunks >= 5);
    end();
}

/* The whole stream has arrived before any callback runs. */
static void lose_third_chunk(int count, bool release)
{
    struct ending ending = {0};
    chunks = 0;
    OK(aie_client_stream(&request, session, TEXT("4"), count, 0, on_chunk, &ending));
    OK(aie_client_reset_sync(session, 0));
    if (release)
        OK(aie_client_release_sync(session, NULL, 0));
    UNTIL(ending.count);
    CHECK(ending.code == AIE_OUT_OF_MEMORY && strstr(ending.error, "memory") && chunks == 2);
}

CASE(a_stream_ends_at_a_chunk_for_which_there_is_no_memory)
{
    session = begin("stateless");
    starve_at = 2;
    lose_third_chunk(3, false);
    lose_third_chunk(5, true);
    session = prepare("stateless");
    lose_third_chunk(5, false);
    CHECK(run("4", 0) == AIE_OUT_OF_MEMORY && chunks == 2);
    end();
}
