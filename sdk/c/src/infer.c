/* Tensors in and out in one call. The session keeps the outputs, so the caller frees nothing. */
#include "client.h"

struct inference {
    aie_data result;
    aie_values values;
    aie_tensor *tensors;
};

void aie__inference_free(aie_client *client, struct inference *inference)
{
    if (!inference)
        return;
    free(inference->tensors);
    aie_values_free(&inference->values);
    aie_free(client, &inference->result);
    free(inference);
}

static int encode(aie_data *dst, aie_client *client, const aie_tensor *src, size_t count)
{
    aie_value *values = calloc(count ? count : 1, sizeof *values);
    if (!values)
        return aie__no_memory();
    for (size_t i = 0; i < count; i++)
        values[i] = (aie_value){.kind = AIE_TENSOR, .tensor = src[i]};
    int code = aie_encode(dst, client, values, count);
    free(values);
    return code;
}

static int run(struct inference *dst, aie_session *session, const aie_tensor *src, size_t count,
               double timeout)
{
    aie_data input;
    if (count)
        REQUIRE(src);
    TRY(encode(&input, session->client, src, count));
    int code = aie_client_process_sync(&dst->result, session, &input, 0, timeout);
    aie_free(session->client, &input);
    TRY(code);
    if ((code = aie_decode(&dst->values, &dst->result)))
        return aie__fail(code, "engine '%s' did not answer with tensors: %s", session->name,
                         aie_last_error());
    if (!(dst->tensors = calloc(dst->values.count + 1, sizeof *dst->tensors)))
        return aie__no_memory();
    for (size_t i = 0; i < dst->values.count; i++) {
        if (dst->values.items[i].kind != AIE_TENSOR)
            return aie__fail(AIE_INVALID_PARAM,
                             "output %zu of engine '%s' is not a tensor; aie_client_process_sync "
                             "and aie_decode take any values",
                             i, session->name);
        dst->tensors[i] = dst->values.items[i].tensor;
    }
    return AIE_SUCCESS;
}

int aie_infer(aie_tensors *dst, aie_session *session, const aie_tensor *src, size_t count,
              double timeout)
{
    REQUIRE(dst);
    *dst = (aie_tensors){0};
    REQUIRE(session);
    struct inference *inference = calloc(1, sizeof *inference);
    int code = inference ? run(inference, session, src, count, timeout) : aie__no_memory();
    /* The old outputs go only now, since they may have been this call's inputs. */
    aie__inference_free(session->client, code ? inference : session->inference);
    TRY(code);
    session->inference = inference;
    *dst = (aie_tensors){inference->tensors, inference->values.count};
    return AIE_SUCCESS;
}
