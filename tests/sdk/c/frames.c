/* A camera's frames: by descriptor, and faster than the model. */
#include "rig.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum { SIZE = 1 << 16, OFFSET = 4096, LENGTH = 10000 };

static int make_memfd(int seals)
{
    int fd = memfd_create("inferd-camera", MFD_ALLOW_SEALING);
    CHECK(!ftruncate(fd, SIZE) && pwrite(fd, "one", 4, OFFSET) == 4);
    CHECK(!(seals & F_SEAL_WRITE) || !fallocate(fd, 0, 0, SIZE));
    CHECK(!fcntl(fd, F_ADD_SEALS, seals));
    return fd;
}

/* Attaches a descriptor, and encodes a part of it as a tensor. */
static aie_data encode_part(int fd)
{
    aie_data whole, input;
    aie_value value = {AIE_TENSOR, .tensor = {AIE_UINT8, 1, (int64_t[]){LENGTH}, {0}, 0}};
    OK(aie_attach(&whole, client, fd));
    OK(aie_view(&value.tensor.data, &whole, OFFSET, LENGTH));
    CHECK(whole.length == SIZE && !strcmp(value.tensor.data.data, "one"));
    OK(aie_encode(&input, client, &value, 1));
    OK(aie_free(client, &whole));
    return input;
}

static bool is_read_in_place(aie_session *session, aie_data input, int fd)
{
    aie_data output;
    struct stat file;
    OK(aie_client_process_sync(&output, session, &input, INODE, 0));
    return !fstat(fd, &file) && file.st_ino == strtoull(output.data, NULL, 10);
}

static bool arrives_as(aie_session *session, aie_data input, const char *text)
{
    aie_data output;
    aie_values values;
    OK(aie_client_process_sync(&output, session, &input, RECODE, 0));
    OK(aie_decode(&values, &output));
    bool same = !strcmp(values.items->tensor.data.data, text);
    aie_values_free(&values);
    return same;
}

CASE(a_sealed_memfd_is_not_copied)
{
    aie_session *session = begin("stateless");
    int sparse = make_memfd(F_SEAL_SHRINK), frozen = make_memfd(F_SEAL_SHRINK | F_SEAL_WRITE);
    aie_data input = encode_part(sparse), other = encode_part(frozen);
    CHECK(is_read_in_place(session, input, sparse) && is_read_in_place(session, other, frozen));
    CHECK(pwrite(sparse, "two", 4, OFFSET) == 4 && !close(sparse) && !close(frozen));
    CHECK(arrives_as(session, input, "two"));
    kill(worker_of(session), SIGKILL);
    UNTIL(worker_deaths);
    CHECK(arrives_as(session, input, "two") && arrives_as(session, other, "one"));
    end();
}

CASE(what_can_shrink_is_copied_each_time)
{
    aie_session *session = begin("stateless");
    int fds[] = {make_memfd(0), open(arguments[1], O_RDWR | O_CREAT, 0600)};
    CHECK(!ftruncate(fds[1], SIZE) && pwrite(fds[1], "one", 4, OFFSET) == 4);
    for (size_t i = 0; i < COUNT(fds); i++) {
        aie_data input = encode_part(fds[i]);
        CHECK(!is_read_in_place(session, input, fds[i]) && arrives_as(session, input, "one"));
        CHECK(pwrite(fds[i], "two", 4, OFFSET) == 4 && arrives_as(session, input, "two"));
        CHECK(!ftruncate(fds[i], OFFSET + 1) && !close(fds[i]));
        FAILS(AIE_INVALID_PARAM, "shrunk", aie_client_process_sync(NULL, session, &input, ECHO, 0));
    }
    CHECK(answers(session, ECHO, "alive") && !worker_deaths);
    end();
}

CASE(a_descriptor_with_no_memory_behind_it_is_refused)
{
    aie_data data;
    begin_with((aie_client_config){0});
    int empty = memfd_create("inferd-camera", 0);
    FAILS(AIE_INVALID_PARAM, "Bad file descriptor", aie_attach(&data, client, -1));
    FAILS(AIE_INVALID_PARAM, "not a DMA-BUF", aie_attach(&data, client, STDIN_FILENO));
    FAILS(AIE_INVALID_PARAM, "has 0 bytes", aie_attach(&data, client, empty));
    CHECK(!close(empty));
    end();
}

/* 90 frames are what a camera makes while a model takes 3 s. The quota has room for four. */
CASE(the_newest_frame_wins_and_none_is_refused)
{
    aie_session *session;
    static struct ending held, endings[90];
    static char frame[1 << 20];
    aie_data plain = aie_bytes(frame, sizeof frame);
    aie_session_config config = {"stateful", .latest_only = true, .on_result = on_result};
    begin_with((aie_client_config){.quota = 4 * sizeof frame});
    OK(aie_client_prepare_sync(&session, NULL, client, &config, NULL, 0));
    hold(session, &held, 0);
    for (size_t i = 0; i < COUNT(endings); i++) {
        frame[0] = (char)i;
        OK(aie_client_process(NULL, session, &plain, ECHO, 0, &endings[i]));
    }
    UNTIL(endings[88].count);
    let_go();
    UNTIL(endings[89].count);
    for (size_t i = 0; i < 89; i++)
        CHECK(endings[i].code == AIE_SUPERSEDED);
    CHECK(!held.code && !endings[89].code && *(char *)endings[89].output.data == 89);
    end();
}
