/* Calls and buffers, with a service that stays up. */
#include "rig.h"

CASE(the_eight_calls)
{
    aie_session *session;
    aie_data output;
    struct ending ending = {0};
    begin_with((aie_client_config){0});
    aie_session_config config = {.engine = "stateful", .on_result = on_result};
    OK(aie_client_prepare_sync(&session, &output, client, &config, TEXT("abc"), 0));
    CHECK(is(output, "cba"));
    OK(aie_client_set_option_sync(session, (aie_option){.number = -129}, TEXT("x"), 0));
    OK(aie_client_get_option_sync(&output, session, (aie_option){.name = "größe"}, TEXT("y"), 0));
    CHECK(is(output, "größe?y"));
    CHECK(answers(session, HISTORY, "prepare:3 -129=x") && answers(session, ECHO, ""));
    OK(aie_client_process(NULL, session, TEXT("later"), ECHO, 0, &ending));
    UNTIL(ending.count);
    CHECK(ending.code == 0 && is(ending.output, "later"));
    FAILS(1700, "released with bye", aie_client_release_sync(session, TEXT("bye"), 0));
    end();
}

CASE(an_engine_is_found_by_its_algorithm)
{
    aie_session *session;
    begin_with((aie_client_config){0});
    aie_session_config config = {.algorithm_type = 77, .algorithm_version = 3};
    OK(aie_client_prepare_sync(&session, NULL, client, &config, NULL, 0));
    const aie_engine_info *info = aie_session_info(session);
    CHECK(!strcmp(info->plugin, "stateful") && info->version == 3 && !info->stateless);
    end();
}

CASE(a_long_description_arrives_in_a_descriptor)
{
    const aie_engine_info *info = aie_session_info(begin("wide"));
    const aie_tensor_spec *last = &info->inputs[999];
    CHECK(info->input_count == 1000 && strstr(last->name, "0999") && last->dtype == AIE_INT8);
    CHECK(last->rank == 2 && last->shape[1] == -1 && last->scale == 0.5 && last->zero_point == -3);
    CHECK(info->output_count == 1 && info->outputs->rank == -1 && info->outputs->scale == 0);
    end();
}

CASE(errors_name_their_cause)
{
    aie_session *other, *session = begin("stateless");
    aie_session_config config = {.engine = "stateles"};
#define PREPARE(src) aie_client_prepare_sync(&other, NULL, client, &config, src, 0)
    FAILS(AIE_ENGINE_NOT_EXIST, "'stateless'", PREPARE(NULL));
    config.engine = "zmq-only";
    FAILS(AIE_INVALID_PARAM, "only the channel 'zmq'", PREPARE(NULL));
    config.engine = "\xff";
    FAILS(AIE_INVALID_PARAM, "UTF-8", PREPARE(NULL));
    config.engine = "stateless";
    FAILS(AIE_ALGORITHM_PROCESS_ERROR, "ValueError: not today", PREPARE(TEXT("refuse")));
    config.priority = 101;
    FAILS(AIE_INVALID_PARAM, "priority", PREPARE(NULL));
    CHECK(!other);
    FAILS(42, "as asked", aie_client_process_sync(NULL, session, TEXT("42"), RAISE, 0));
    FAILS(AIE_FAILURE, "as asked", aie_client_process_sync(NULL, session, TEXT("0"), RAISE, 0));
    FAILS(AIE_INVALID_PARAM, "timeout", aie_client_process_sync(NULL, session, NULL, ECHO, NAN));
    FAILS(AIE_NULL_PARAM, "session", aie_client_process_sync(NULL, NULL, NULL, ECHO, 0));
    aie_data nothing = aie_bytes(NULL, 1);
    FAILS(AIE_NULL_PARAM, "data", aie_client_process_sync(NULL, session, &nothing, ECHO, 0));
    CHECK(answers(session, ECHO, "fine") && !worker_deaths && !server_deaths);
    end();
}

CASE(buffers_have_one_owner)
{
    aie_session *session = begin("stateless");
    aie_data buffer, slot, other, none = {0};
    OK(aie_alloc(&buffer, client, 100));
    CHECK((uintptr_t)buffer.data % 64 == 0);
    memcpy(buffer.data, "0123456789", 10);
    OK(aie_view(&slot, &buffer, 2, 3));
    OK(aie_client_process_sync(&other, session, &slot, ECHO, 0));
    CHECK(is(other, "234"));
    FAILS(AIE_INVALID_PARAM, "outside", aie_view(&other, &buffer, 99, 2));
    FAILS(AIE_OWNERSHIP_ERROR, "a part", aie_free(client, &slot));
    FAILS(AIE_OWNERSHIP_ERROR, "not a buffer", aie_free(client, TEXT("mine")));
    aie_data stale = buffer;
    stale.length++;
    FAILS(AIE_INVALID_PARAM, "outside", aie_client_process_sync(NULL, session, &stale, ECHO, 0));
    OK(aie_free(client, &buffer));
    OK(aie_alloc(&other, client, 100));
    CHECK(other.data == stale.data);
    FAILS(AIE_OWNERSHIP_ERROR, "freed", aie_free(client, &buffer));
    FAILS(AIE_OWNERSHIP_ERROR, "freed", aie_free(client, &stale));
    FAILS(AIE_OWNERSHIP_ERROR, "freed", aie_client_process_sync(NULL, session, &slot, ECHO, 0));
    OK(aie_free(client, &none));
    end();
}

CASE(small_blocks_take_few_segments_up_to_the_quota)
{
    begin_with((aie_client_config){.quota = 8 << 20});
    int count = 0;
    for (aie_data block; !aie_alloc(&block, client, 4096);)
        count++;
    CHECK(count == 2048 && count_mappings() < 40);
    end();
}

CASE(the_pool_keeps_blocks_apart_and_within_its_quota)
{
    begin_with((aie_client_config){.quota = 4 << 20});
    aie_data held[64] = {{0}}, whole;
    srand(1);
    for (int round = 0; round < 4000; round++) {
        int index = rand() % 64;
        for (size_t i = 0; i < held[index].length; i += 61)
            CHECK(((char *)held[index].data)[i] == index);
        OK(aie_free(client, &held[index]));
        OK(aie_alloc(&held[index], client, rand() % (1 << rand() % 16)));
        memset(held[index].data, index, held[index].length);
    }
    FAILS(AIE_OUT_OF_MEMORY, "quota", aie_alloc(&whole, client, 4 << 20));
    FAILS(AIE_OUT_OF_MEMORY, "quota", aie_alloc(&whole, client, SIZE_MAX));
    for (size_t i = 0; i < COUNT(held); i++)
        OK(aie_free(client, &held[i]));
    OK(aie_alloc(&whole, client, 4 << 20));
    for (size_t i = 0; i < 2; i++) { /* the holes of one segment join again */
        OK(aie_free(client, &whole));
        for (size_t j = 0; j < COUNT(held); j++)
            OK(aie_alloc(&held[j], client, 65536));
        for (size_t j = 1; j < COUNT(held); j++)
            OK(aie_free(client, &held[j * 27 % 64]));
        OK(aie_alloc(&whole, client, 63 * 65536));
        OK(aie_free(client, &held[0]));
    }
    end();
}

CASE(tensors_and_results_travel_without_a_copy)
{
    aie_session *first = begin("stateless"), *second = prepare("stateful");
    aie_data numbers, input, once, twice;
    aie_values values;
    OK(aie_alloc(&numbers, client, 5000 * sizeof(float)));
    aie_value tensor = {AIE_TENSOR, .tensor = {AIE_FLOAT32, 1, (int64_t[]){5000}, numbers, 0}};
    OK(aie_encode(&input, client, &tensor, 1));
    ((float *)numbers.data)[4999] = 1.5f;
    OK(aie_free(client, &numbers));
    OK(aie_client_process_sync(&once, first, &input, SHARE, 0));
    OK(aie_decode(&values, &once));
    CHECK(input.length < 64 && once.length < 64 && values.items[1].integer == 2);
    OK(aie_encode(&input, client, values.items, 1));
    aie_values_free(&values);
    OK(aie_free(client, &once));
    OK(aie_client_release_sync(first, NULL, 0));
    OK(aie_client_process_sync(&twice, second, &input, SHARE, 0));
    OK(aie_client_process_sync(&once, second, &twice, RECODE, 0));
    OK(aie_decode(&values, &once));
    CHECK(input.length < 64 && ((float *)values.items->tensor.data.data)[4999] == 6.0f);
    aie_values_free(&values);
    end();
}

CASE(more_tensors_than_a_message_has_parts)
{
    aie_session *session = begin("stateless");
    aie_value tensors[300];
    aie_data input, output;
    aie_values values;
    for (int i = 0; i < 300; i++) {
        tensors[i] = (aie_value){AIE_TENSOR, .tensor = {.dtype = AIE_INT32}};
        OK(aie_alloc(&tensors[i].tensor.data, client, sizeof i));
        memcpy(tensors[i].tensor.data.data, &i, sizeof i);
    }
    OK(aie_encode(&input, client, tensors, 300));
    OK(aie_client_process_sync(&output, session, &input, RECODE, 0));
    OK(aie_decode(&values, &output));
    for (int i = 0; i < 300; i++)
        CHECK(*(int *)values.items[i].tensor.data.data == i);
    aie_values_free(&values);
    end();
}

CASE(the_service_counts_buffers_and_idle_segments_go)
{
    aie_session *session = begin("stateless");
    static char frame[1 << 20];
    aie_data mine, result, plain = aie_bytes(frame, sizeof frame);
    OK(aie_alloc(&mine, client, 1000));
    OK(aie_client_process_sync(&result, session, &plain, ECHO, 0));
    ask_python("buffers 2 1049576");
    OK(aie_free(client, &mine));
    OK(aie_free(client, &result));
    ask_python("buffers 0 0");
    UNTIL(!count_mappings());
    OK(aie_client_process_sync(&result, session, &plain, ECHO, 0));
    end();
}

CASE(a_result_that_outlives_its_session_still_counts)
{
    aie_session *session = begin("stateless");
    aie_data input, kept;
    OK(aie_alloc(&input, client, 33 << 20));
    OK(aie_client_process_sync(&kept, session, &input, ECHO, 0));
    OK(aie_client_release_sync(session, NULL, 0));
    ask_python("buffers 1");
    session = prepare("stateless");
    FAILS(AIE_OUT_OF_MEMORY, "client_memory",
          aie_client_process_sync(NULL, session, &input, ECHO, 0));
    OK(aie_free(client, &kept));
    ask_python("buffers 1");
    OK(aie_client_process_sync(NULL, session, &input, ECHO, 0));
    end();
}

CASE(a_timeout_does_not_end_the_loan)
{
    aie_session *session = begin("stateless");
    struct ending held = {0}, queued = {0};
    aie_data gate = hold(session, &held, 0.5), copy = gate, next;
    uint64_t request;
    FAILS(AIE_SYNC_MSG_TIMEOUT, "0.01 s", aie_client_process_sync(NULL, session, NULL, ECHO, 0.01));
    OK(aie_client_process(&request, session, NULL, CRASH, 0, &queued));
    OK(aie_client_cancel(session, request));
    UNTIL(held.count && queued.count);
    CHECK(held.code == AIE_SYNC_MSG_TIMEOUT && queued.code == AIE_CANCELLED);
    FAILS(AIE_SYNC_MSG_TIMEOUT, "still lent", aie_wait_returned_sync(client, &gate, 0.01));
    OK(aie_free(client, &gate));
    OK(aie_alloc(&next, client, copy.length));
    CHECK(next.data != copy.data && aie_is_lent(client, &copy) && !aie_is_lent(client, &next));
    let_go();
    OK(aie_wait_returned_sync(client, &copy, 0));
    OK(aie_alloc(&next, client, copy.length));
    CHECK(next.data == copy.data && answers(session, ECHO, "alive") && !worker_deaths);
    end();
}

CASE(a_loan_outlives_its_session)
{
    aie_session *session = begin("stateless");
    struct ending held = {0};
    aie_data gate = hold(session, &held, INFINITY);
    FAILS(AIE_SYNC_MSG_TIMEOUT, "did not answer", aie_client_release_sync(session, NULL, 0.01));
    CHECK(held.count && held.code == AIE_SERVER_NOT_INIT && aie_is_lent(client, &gate));
    let_go();
    UNTIL(!aie_is_lent(client, &gate));
    end();
}

CASE(a_full_socket_delays_requests_and_a_full_session_refuses_them)
{
    aie_session *session = begin("stateless");
    static struct ending endings[200];
    char bytes[4096] = {0};
    aie_data input = aie_bytes(bytes, sizeof bytes);
    hold(session, &endings[0], 0);
    for (int i = 1; i < 200; i++) {
        bytes[0] = (char)i;
        OK(aie_client_process(NULL, session, &input, ECHO, 0, &endings[i]));
    }
    FAILS(AIE_QUEUE_FULL, "max_in_flight", aie_client_process(NULL, session, NULL, ECHO, 0, NULL));
    let_go();
    OK(aie_client_release_sync(session, NULL, 0));
    for (int i = 1; i < 200; i++)
        CHECK(endings[i].count && *(char *)endings[i].output.data == (char)i);
    end();
}

CASE(a_result_read_during_a_wait_still_wakes_the_loop)
{
    aie_session *session = begin("stateless");
    struct ending early = {0}, last = {0};
    OK(aie_client_process(NULL, session, NULL, ECHO, INFINITY, &early));
    CHECK(answers(session, ECHO, "x") && answers(session, ECHO, "y") && !early.count);
    CHECK(poll(&(struct pollfd){aie_client_fd(client), POLLIN, 0}, 1, 1000) == 1);
    OK(aie_client_dispatch(client));
    CHECK(early.count && poll(&(struct pollfd){aie_client_fd(client), POLLIN, 0}, 1, 0) == 0);
    OK(aie_client_process(NULL, session, NULL, ECHO, 0, &last));
    end();
    CHECK(last.count && last.code == AIE_SERVER_NOT_INIT);
}

static void release_from_callback(aie_result *result, void *user)
{
    aie_session **place = user, *session = *place;
    ++*(int *)result->tag;
    FAILS(AIE_INVALID_PARAM, "inside its callback", aie_client_destroy(client));
    if (session) {
        *place = NULL;
        CHECK(answers(session, ECHO, "nested"));
        OK(aie_client_release_sync(session, NULL, 0));
    }
}

CASE(a_callback_may_call_and_release)
{
    aie_session *session;
    int results = 0;
    aie_session_config config = {"stateless", .on_result = release_from_callback, .user = &session};
    begin_with((aie_client_config){0});
    OK(aie_client_prepare(&session, client, &config, NULL));
    for (int i = 0; i < 3; i++)
        OK(aie_client_process(NULL, session, TEXT("x"), ECHO, 0, &results));
    UNTIL(results);
    CHECK(results == 3);
    ask_python("buffers 0 0");
    end();
}

CASE(a_forked_child_cannot_disturb_its_parent)
{
    aie_session *session = begin("stateful");
    struct ending held = {0};
    hold(session, &held, 0);
    int status;
    pid_t child = fork();
    if (!child) {
        FAILS(AIE_SERVER_NOT_INIT, "fork", aie_client_process_sync(NULL, session, NULL, ECHO, 0));
        end();
        _exit(held.count);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    let_go();
    UNTIL(held.count);
    CHECK(!held.code && answers(session, HISTORY, "prepare:3"));
    end();
}

CASE(what_was_live_at_a_fork_never_shows_later_data)
{
    aie_session *session = begin("stateless");
    aie_data buffer, result;
    int go[2], status;
    OK(aie_alloc(&buffer, client, 10000));
    memset(buffer.data, 'a', buffer.length);
    OK(aie_client_process_sync(&result, session, &buffer, ECHO, 0));
    CHECK(!pipe(go));
    pid_t child = fork();
    if (!child) {
        for (int fd = 3; fd < 64; fd++) /* as a daemon does */
            if (fd != go[0])
                close(fd);
        CHECK(read(go[0], &(char){0}, 1) == 0);
        CHECK(*(char *)buffer.data == 'a');
        CHECK(*(char *)result.data == 'a');
        _exit(0);
    }
    void *places[2];
    for (int i = 0; i < 20; i++) {
        OK(aie_free(client, &buffer));
        OK(aie_free(client, &result));
        OK(aie_alloc(&buffer, client, 10000));
        memset(buffer.data, 'b', buffer.length);
        OK(aie_client_process_sync(&result, session, &buffer, ECHO, 0));
        CHECK(!i || (buffer.data == places[0] && result.data == places[1])); /* later ones are */
        places[0] = buffer.data;
        places[1] = result.data;
    }
    CHECK(!close(go[0]) && !close(go[1]) && waitpid(child, &status, 0) == child && status == 0);
    end();
}

CASE(a_process_that_forks_often_does_not_grow)
{
    begin_with((aie_client_config){.quota = 1 << 20});
    aie_session *session = prepare("stateless");
    aie_data kept, buffer, result;
    OK(aie_alloc(&kept, client, 1));
    for (int i = 0; i < 60; i++) {
        OK(aie_alloc(&buffer, client, 30000));
        OK(aie_client_process_sync(&result, session, &buffer, ECHO, 0));
        pid_t child = fork();
        if (!child)
            _exit(0);
        CHECK(waitpid(child, NULL, 0) == child);
        OK(aie_free(client, &buffer));
        OK(aie_free(client, &result));
    }
    UNTIL(count_mappings() <= 3);
    end();
}

CASE(the_outputs_of_infer_may_be_its_next_inputs)
{
    aie_session *session = begin("add");
    float numbers[] = {1, 2, 3, 4};
    aie_tensor input = {AIE_FLOAT32, 2, (int64_t[]){1, 4}, aie_bytes(numbers, sizeof numbers), 0};
    aie_tensors outputs = {&input, 1}, none;
    for (int i = 0; i < 10; i++)
        OK(aie_infer(&outputs, session, outputs.items, outputs.count, 0));
    input.dtype = AIE_INT32;
    FAILS(AIE_INVALID_PARAM, "int32", aie_infer(&none, session, &input, 1, 0));
    FAILS(AIE_NULL_PARAM, "src", aie_infer(&none, session, NULL, 1, 0));
    CHECK(!none.count && outputs.count == 1 && outputs.items->shape[1] == 4);
    CHECK(((float *)outputs.items->data.data)[3] == 14);
    ask_python("buffers 1");
    OK(aie_client_release_sync(session, NULL, 0));
    FAILS(AIE_INVALID_PARAM, "output 1 of engine 'mixed'",
          aie_infer(&none, prepare("mixed"), &input, 1, 0));
    ask_python("buffers 0");
    end();
}
