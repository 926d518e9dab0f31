/* Events, each of which marks a point in a stream or in a capture. */
#include "internal.h"
#include <stdlib.h>

static void require_context_alive(const Event *event) {
    if (event->context->destroyed)
        undefined_behaviour("an event was used after its context was destroyed");
}

int sim_event_create(CUevent *created) {
    Event *event = malloc(sizeof *event);
    *event = (Event){.context = sim_current()};
    *created = event;
    return CUDA_SUCCESS;
}

int sim_event_destroy(CUevent event) {
    require_context_alive(event);
    if (!event->in_graph)
        free(event);
    return CUDA_SUCCESS;
}

/* The "external" flags make a node of the call, and are invalid outside a capture. */
static int add_external_node(Stream *stream, OperationKind kind, Event *event) {
    if (!stream->capture)
        return CUDA_ERROR_INVALID_VALUE;
    event->in_graph = true;
    return enqueue(stream, (Operation){.kind = kind, .event = event});
}

int sim_event_record(CUevent event, CUstream handle, unsigned flags) {
    LOCKED;
    require_context_alive(event);
    Stream *stream = resolve(handle);
    if (stream->context != event->context)
        return CUDA_ERROR_INVALID_HANDLE;
    if (flags & CU_EVENT_RECORD_EXTERNAL)
        return add_external_node(stream, OP_EXTERNAL_RECORD, event);
    TRY(check_stream_usable(stream));
    if (!stream->capture)
        TRY(enqueue(stream, (Operation){.kind = OP_MARKER}));
    event->position = end_of(stream);
    event->capture = stream->capture;
    event->progress = stream->progress;
    return CUDA_SUCCESS;
}

/* The stream and the event may belong to different contexts. */
int sim_event_wait(CUstream handle, CUevent event, unsigned flags) {
    LOCKED;
    require_context_alive(event);
    Stream *stream = resolve(handle);
    if (flags & CU_EVENT_WAIT_EXTERNAL)
        return add_external_node(stream, OP_EXTERNAL_WAIT, event);
    TRY(check_stream_usable(stream));
    if (!event->position.stream)
        return CUDA_SUCCESS;
    if (event->capture)
        return join_capture(stream, event->capture, &event->progress);
    if (stream->capture)
        return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    return enqueue(stream, (Operation){.kind = OP_WAIT, .wait = event->position});
}

/* A captured event stands for no work that is going to run, so the host cannot ask about it. */
static int check_not_captured(Event *event) {
    if (!event->capture)
        return CUDA_SUCCESS;
    if (event->capture->ended)
        return CUDA_ERROR_INVALID_VALUE;
    return invalidate(event->capture, CUDA_ERROR_CAPTURED_EVENT);
}

/* The manual does not list this among the "potentially unsafe" calls, but torch's developers
 * report that a query of any event can spoil a capture. A setting chooses between the two. */
int sim_event_query(CUevent event) {
    LOCKED;
    require_context_alive(event);
    TRY(check_not_captured(event));
    if (sim_setting("SIMCUDA_UNSAFE_QUERY", false))
        TRY(check_unsafe_call());
    Stream *stream = event->position.stream;
    return stream && stream->done < event->position.count ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

int sim_event_sync(CUevent event) {
    LOCKED;
    require_context_alive(event);
    count_host_sync();
    TRY(check_not_captured(event));
    if (event->position.stream)
        run_until(event->position);
    return CUDA_SUCCESS;
}
