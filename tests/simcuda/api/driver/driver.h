/* The driver API (libcuda) over the simulated machine.
 *
 * NVIDIA's header checks the signatures, and adds the version suffixes such as _v2.
 */
#pragma once
#include "machine.h"

/* A default stream is the current context's, so only that kind of stream needs one. */
static inline int check_stream(CUstream stream) {
    return sim_is_default_stream(stream) ? sim_check_current() : sim_check_started();
}
