/* What a client sees when a worker or the server ends. */
#include "rig.h"

#include <sys/resource.h>

CASE(a_stateless_engine_loses_only_the_running_request)
{
    aie_session *session = begin("stateless"), *twin = prepare("stateless");
    const aie_engine_info *info = aie_session_info(session);
    struct ending held = {0}, queued = {0};
    static char frame[100000] = "kept";
    aie_data kept, plain = aie_bytes(frame, sizeof frame);
    OK(aie_client_process_sync(&kept, session, &plain, ECHO, 0));
    pid_t worker = worker_of(session);
    aie_data gate = hold(session, &held, 0);
    OK(aie_client_process(NULL, session, &kept, ECHO, 0, &queued));
    kill(worker, SIGKILL);
    UNTIL(queued.count);
    CHECK(held.code == AIE_WORKER_DIED && strstr(held.error, "while it ran this request"));
    CHECK(!queued.code && !strcmp(queued.output.data, "kept") && !strcmp(kept.data, "kept"));
    CHECK(worker_deaths == 1 && !server_deaths && strstr(cause, "SIGKILL"));
    CHECK(!aie_is_lent(client, &gate) && answers(twin, ECHO, "too"));
    CHECK(aie_session_info(session) == info && info->stateless);
    end();
}

CASE(a_stateful_session_hears_once_and_gets_its_options_back)
{
    aie_session *session = begin("stateful");
    char big[5000];
    memset(big, 'z', sizeof big);
    aie_data value = aie_bytes(big, sizeof big);
    OK(aie_client_set_option_sync(session, (aie_option){.name = "a"}, TEXT("1"), 0));
    OK(aie_client_set_option_sync(session, (aie_option){.number = 7}, &value, 0));
    OK(aie_client_set_option_sync(session, (aie_option){.name = "a"}, TEXT("2"), 0));
    CHECK(aie_client_set_option_sync(session, (aie_option){.name = "bad"}, NULL, 0) == 1700);
    big[0] = '!';
    kill(worker_of(session), SIGKILL);
    UNTIL(worker_deaths);
    FAILS(AIE_STATE_LOST, "afresh", aie_client_process_sync(NULL, session, NULL, ECHO, 0));
    CHECK(answers(session, HISTORY, "prepare:3 7=zzzzzzzz a=2"));

    struct ending held = {0}, queued = {0};
    pid_t worker = worker_of(session);
    hold(session, &held, 0);
    OK(aie_client_process(NULL, session, NULL, ECHO, 0, &queued));
    kill(worker, SIGKILL);
    UNTIL(queued.count);
    CHECK(queued.code == AIE_WORKER_DIED && strstr(queued.error, "may have run"));
    CHECK(answers(session, HISTORY, "prepare:3 7=zzzzzzzz a=2") && worker_deaths == 2);
    end();
}

CASE(a_reset_keeps_the_options_and_does_not_mind_lost_state)
{
    aie_session *session = begin("stateful");
    OK(aie_client_set_option_sync(session, (aie_option){.name = "a"}, TEXT("1"), 0));
    OK(aie_client_reset_sync(session, 0));
    CHECK(answers(session, HISTORY, "prepare:3 a=1 reset"));
    kill(worker_of(session), SIGKILL);
    UNTIL(worker_deaths);
    OK(aie_client_reset_sync(session, 0));
    CHECK(answers(session, HISTORY, "prepare:3 a=1 reset"));
    end();
}

CASE(a_client_that_never_dispatches_recovers_too)
{
    aie_session *other, *session = begin("stateless");
    FAILS(AIE_WORKER_DIED, "SIGKILL", aie_client_process_sync(NULL, session, NULL, CRASH, 0));
    CHECK(answers(session, ECHO, "again") && !worker_deaths);
    aie_session_config config = {.engine = "stateless"};
    FAILS(AIE_WORKER_DIED, "while it prepared",
          aie_client_prepare_sync(&other, NULL, client, &config, TEXT("crash"), 0));
    CHECK(answers(session, ECHO, "and again"));
    end();
}

CASE(an_idle_unload_goes_unnoticed)
{
    aie_session *session = begin("drowsy");
    pid_t worker = worker_of(session);
    while (!kill(worker, 0))
        usleep(5000);
    CHECK(worker_of(session) != worker);
    OK(aie_client_dispatch(client));
    CHECK(!worker_deaths);
    end();
}

CASE(a_session_hears_that_its_tensors_changed_while_it_had_no_worker)
{
    aie_session *session = begin("fickle");
    for (pid_t worker = worker_of(session); !kill(worker, 0); usleep(5000))
        OK(aie_client_dispatch(client));
    ask_python("widen");
    FAILS(AIE_STATE_LOST, "other inputs", aie_client_reset_sync(session, 0));
    CHECK(aie_session_info(session)->input_count == 1000 && answers(session, ECHO, "now"));
    end();
}

CASE(a_release_waits_for_requests_that_are_sent_again)
{
    aie_session *session = begin("stateless");
    struct ending crash = {0}, queued = {0};
    OK(aie_client_process(NULL, session, NULL, CRASH, 0, &crash));
    OK(aie_client_process(NULL, session, TEXT("kept"), ECHO, 0, &queued));
    OK(aie_client_release_sync(session, NULL, 0));
    CHECK(crash.code == AIE_WORKER_DIED && !queued.code && is(queued.output, "kept"));
    end();
}

CASE(a_stateful_session_hears_of_a_planned_replacement)
{
    aie_session *session = begin("reloaded");
    pid_t worker = worker_of(session);
    ask_python("reload");
    while (!kill(worker, 0))
        usleep(5000);
    FAILS(AIE_STATE_LOST, "replaced", aie_client_process_sync(NULL, session, NULL, ECHO, 0));
    CHECK(worker_of(session) != worker && !worker_deaths);
    end();
}

CASE(sessions_outlive_the_server)
{
    aie_session *busy = begin("stateless"), *idle = prepare("stateful");
    struct ending held = {0};
    OK(aie_client_set_option_sync(idle, (aie_option){.name = "a"}, TEXT("1"), 0));
    aie_data gate = hold(busy, &held, 0);
    ask_python("kill-server");
    UNTIL(held.count && !aie_is_lent(client, &gate));
    CHECK(held.code == AIE_SA_SERVICE_EXCEPTION && server_deaths == 1 && !worker_deaths);
    CHECK(answers(busy, ECHO, "back"));
    FAILS(AIE_STATE_LOST, "server", aie_client_process_sync(NULL, idle, NULL, ECHO, 0));
    CHECK(answers(idle, HISTORY, "prepare:3 a=1"));
    end();
}

CASE(a_client_may_start_before_the_service)
{
    aie_session *session;
    struct ending early = {0};
    aie_session_config config = {.engine = "stateless", .on_result = on_result};
    begin_with((aie_client_config){.dir = arguments[1]});
    FAILS(AIE_SA_SERVICE_EXCEPTION, "No such file",
          aie_client_prepare_sync(&session, NULL, client, &config, NULL, 0.05));
    OK(aie_client_prepare(&session, client, &config, NULL));
    OK(aie_client_process(NULL, session, TEXT("early"), ECHO, 0, &early));
    OK(aie_client_dispatch(client));
    CHECK(!symlink(arguments[0], arguments[1]));
    UNTIL(early.count);
    CHECK(is(early.output, "early") && !server_deaths);
    end();
}

CASE(running_out_of_descriptors_is_an_error_that_passes)
{
    aie_session *other, *session = begin("stateless");
    aie_session_config config = {.engine = "stateless"};
    aie_data buffer;
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, limit.rlim_max});
    FAILS(AIE_OUT_OF_MEMORY, "open files", aie_alloc(&buffer, client, 1));
    FAILS(AIE_OUT_OF_MEMORY, "ulimit -n",
          aie_client_prepare_sync(&other, NULL, client, &config, NULL, 0));
    setrlimit(RLIMIT_NOFILE, &limit);
    CHECK(answers(session, ECHO, "still") && answers(prepare("stateless"), ECHO, "new"));
    end();
}

CASE(sessions_are_refused_while_the_open_ones_still_work)
{
    static char frame[100000];
    aie_data result, plain = aie_bytes(frame, sizeof frame);
    aie_session *other, *first = begin("stateful");
    aie_session_config config = {.engine = "stateful"};
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, limit.rlim_max});
    int count = 0;
    for (; !aie_client_prepare_sync(&other, NULL, client, &config, NULL, 0); count++) {
        OK(aie_client_process_sync(&result, other, &plain, ECHO, 0));
        if (count % 2) /* its result keeps a descriptor */
            OK(aie_client_release_sync(other, NULL, 0));
    }
    CHECK(count > 10 && strstr(aie_last_error(), "a new session needs 32"));
    OK(aie_client_process_sync(&result, first, &plain, ECHO, 0));
    end();
}

CASE(descriptors_that_run_out_after_the_question_cost_only_that_session)
{
    aie_session *other, *session = begin("stateful");
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    for (int wide = 0; wide < 2; wide++) {
        aie_session_config config = {.engine = wide ? "wide" : "stateless"};
        OK(aie_client_prepare(&other, client, &config, NULL));
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, limit.rlim_max});
        int code = aie_client_process_sync(NULL, other, NULL, ECHO, 0);
        setrlimit(RLIMIT_NOFILE, &limit);
        CHECK(code == AIE_OUT_OF_MEMORY && strstr(aie_last_error(), "ulimit -n"));
        CHECK(answers(other, ECHO, "now") && answers(session, HISTORY, "prepare:3"));
    }
    end();
}
