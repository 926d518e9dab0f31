/* The driver API for streams, events and stream capture. */
#include "driver.h"

/* ---- Streams ---- */

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    TRY(sim_check_current());
    return sim_stream_create(stream, flags);
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    return cuStreamCreate(stream, flags);
}

CUresult cuStreamDestroy(CUstream stream) {
    return sim_stream_destroy(stream);
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    TRY(check_stream(stream));
    *context = sim_stream_context(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext *context, CUgreenCtx *green) {
    if (green)
        *green = NULL;
    return cuStreamGetCtx(stream, context);
}

CUresult cuStreamGetDevice(CUstream stream, CUdevice *device) {
    TRY(check_stream(stream));
    *device = sim_stream_device(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetFlags(CUstream stream, unsigned *flags) {
    TRY(check_stream(stream));
    *flags = sim_stream_flags(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetPriority(CUstream stream, int *priority) {
    TRY(check_stream(stream));
    *priority = SIM_LEAST_PRIORITY;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    TRY(check_stream(stream));
    return sim_stream_sync(stream);
}

/* Work runs only when it is waited for, so a loop that polls would otherwise never end. */
CUresult cuStreamQuery(CUstream stream) {
    return cuStreamSynchronize(stream);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    TRY(check_stream(stream));
    return sim_event_wait(stream, event, flags);
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
    TRY(check_stream(stream));
    return sim_call(stream, function, argument);
}

/* ---- Events ---- */

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    TRY(sim_check_current());
    return sim_event_create(event);
}

CUresult cuEventDestroy(CUevent event) {
    return sim_event_destroy(event);
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
    TRY(check_stream(stream));
    return sim_event_record(event, stream, flags);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    return cuEventRecordWithFlags(event, stream, CU_EVENT_RECORD_DEFAULT);
}

CUresult cuEventQuery(CUevent event) {
    return sim_event_query(event);
}

CUresult cuEventSynchronize(CUevent event) {
    return sim_event_sync(event);
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    *milliseconds = 0;
    return CUDA_SUCCESS;
}

/* ---- Capture and graphs ---- */

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    TRY(check_stream(stream));
    return sim_capture_begin(stream, mode);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    TRY(check_stream(stream));
    return sim_capture_end(stream, graph);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    TRY(check_stream(stream));
    return sim_capture_status(stream, (int *)status, NULL, NULL);
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                CUgraph *graph, const CUgraphNode **dependencies,
                                const CUgraphEdgeData **edges, size_t *dependency_count) {
    if (dependency_count)
        *dependency_count = 0;
    TRY(check_stream(stream));
    return sim_capture_status(stream, (int *)status, (unsigned long long *)id, graph);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    return sim_capture_exchange_mode((int *)mode);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                     unsigned long long flags) {
    *executable = (CUgraphExec)graph;
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    TRY(check_stream(stream));
    return sim_graph_launch((CUgraph)executable, stream);
}

/* A graph is never freed, because it is also its own executable. */
CUresult cuGraphDestroy(CUgraph graph) {
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    return CUDA_SUCCESS;
}
