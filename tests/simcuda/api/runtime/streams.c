/* The runtime API for streams, events and stream capture. */
#include "runtime.h"

/* ---- Streams ---- */

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    TRY(need_context());
    return remember(sim_stream_create(stream, flags));
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return sim_stream_destroy(stream);
}

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned *flags) {
    TRY(need_context());
    *flags = sim_stream_flags(stream);
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    *priority = SIM_LEAST_PRIORITY;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    TRY(need_context());
    return remember(sim_stream_sync(stream));
}

/* Work runs only when it is waited for, so a loop that polls would otherwise never end. */
cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return cudaStreamSynchronize(stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    TRY(need_context());
    return remember(sim_event_wait(stream, event, flags));
}

/* ---- Events ---- */

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    TRY(need_context());
    return remember(sim_event_create(event));
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

/* This can create a context on the current device, as torch's c10/cuda/CUDAEvent.h warns. */
cudaError_t cudaEventDestroy(cudaEvent_t event) {
    TRY(need_context());
    return remember(sim_event_destroy(event));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    TRY(need_context());
    return remember(sim_event_record(event, stream, flags));
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return cudaEventRecordWithFlags(event, stream, cudaEventRecordDefault);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return sim_event_query(event);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return sim_event_sync(event);
}

/* The same file says that this can create a context too, unlike the two functions above. */
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    TRY(need_context());
    *milliseconds = 0;
    return cudaSuccess;
}

/* ---- Capture and graphs ---- */

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    TRY(need_context());
    return remember(sim_capture_begin(stream, mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    TRY(need_context());
    return remember(sim_capture_end(stream, graph));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    TRY(need_context());
    return remember(sim_capture_status(stream, (int *)status, NULL, NULL));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count) {
    if (dependency_count)
        *dependency_count = 0;
    TRY(need_context());
    return remember(sim_capture_status(stream, (int *)status, id, graph));
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    return sim_capture_exchange_mode((int *)mode);
}

/* The nodes can be counted, but not listed. */
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = sim_graph_size(graph);
    return nodes ? cudaErrorNotSupported : cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph,
                                 unsigned long long flags) {
    *executable = (cudaGraphExec_t)graph;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags) {
    return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    TRY(need_context());
    return remember(sim_graph_launch((cudaGraph_t)executable, stream));
}

/* A graph is never freed, because it is also its own executable. */
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    return cudaSuccess;
}
