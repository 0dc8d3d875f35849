/* Cases that test_client.py runs one by one, each in surroundings of its own. */
#include "rig.h"

/* Sends the bytes on standard input as a model's one input, and writes its first output. */
CASE(infer)
{
    aie_session *session = begin(arguments[1]);
    const aie_tensor_spec *spec = aie_session_info(session)->inputs;
    int64_t shape[8];
    for (int i = 0; i < spec->rank; i++)
        shape[i] = spec->shape[i] < 0 ? 1 : spec->shape[i];
    static char bytes[1 << 20];
    aie_data read = aie_bytes(bytes, fread(bytes, 1, sizeof bytes, stdin));
    aie_tensors outputs;
    OK(aie_infer(&outputs, session, &(aie_tensor){spec->dtype, spec->rank, shape, read, 0}, 1, 0));
    fwrite(outputs.items->data.data, 1, outputs.items->data.length, stdout);
    end();
}

CASE(be_refused)
{
    aie_session *session;
    begin_with((aie_client_config){0});
    aie_session_config config = {.engine = "any"};
    int code = aie_client_prepare_sync(&session, NULL, client, &config, NULL, 0);
    printf("%d %s", code, aie_last_error());
    end();
}

/* The client sends no Cancel while it sleeps, so only the worker can drop the late request. */
CASE(keep_deadlines)
{
    aie_session *session = begin("stateful");
    struct ending held = {0}, late = {0};
    OK(aie_client_process_sync(NULL, session, NULL, ECHO, 10));
    hold(session, &held, 0);
    OK(aie_client_process(NULL, session, NULL, ECHO, 0.01, &late));
    usleep(1200000);
    let_go();
    usleep(100000);
    UNTIL(late.count);
    CHECK(!held.code && late.code == AIE_SYNC_MSG_TIMEOUT);
    end();
}
