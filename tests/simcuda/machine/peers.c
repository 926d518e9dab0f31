/* Peer access, without which a copy between two GPUs goes through the host. */
#include "internal.h"
#include <stdlib.h>

/* This lets one context reach the memory of another. It says nothing of the other direction. */
typedef struct Grant {
    struct Grant *next;
    Context *context;
    Context *peer;
} Grant;

static Grant *grants;
static long staged_copies;

long sim_staged_copies(void) {
    return staged_copies;
}

bool sim_can_access_peer(int device, int peer) {
    return device != peer && sim_setting("SIMCUDA_PEERS", false);
}

/* Returns the link that points to this grant, or else the NULL link that ends the list. */
static Grant **find_grant(Context *context, Context *peer) {
    Grant **link = &grants;
    while (*link && ((*link)->context != context || (*link)->peer != peer))
        link = &(*link)->next;
    return link;
}

int sim_enable_peer(CUcontext peer) {
    LOCKED;
    Context *context = sim_current();
    if (!peer || !peer->active || peer == context)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (!sim_can_access_peer(context->device, peer->device))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    Grant **link = find_grant(context, peer);
    if (*link)
        return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    *link = malloc(sizeof **link);
    **link = (Grant){.context = context, .peer = peer};
    return CUDA_SUCCESS;
}

int sim_disable_peer(CUcontext peer) {
    LOCKED;
    if (!peer || peer->destroyed)
        return CUDA_ERROR_INVALID_CONTEXT;
    Grant **link = find_grant(sim_current(), peer);
    Grant *grant = *link;
    if (!grant)
        return CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
    *link = grant->next;
    free(grant);
    return CUDA_SUCCESS;
}

/* The programming guide names no direction, so a grant in either one makes a copy direct. */
void count_if_staged(const void *target, const void *source) {
    Allocation to = sim_allocation_at(target);
    Allocation from = sim_allocation_at(source);
    if (to.kind != SIM_DEVICE || from.kind != SIM_DEVICE || to.device == from.device)
        return;
    if (!*find_grant(to.context, from.context) && !*find_grant(from.context, to.context))
        staged_copies++;
}
