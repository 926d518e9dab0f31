"""The CUDA functions of ``torch._C`` that are no use of the current GPU, from torch 2.8 to 2.16.

Any other with one of the prefixes counts as a use, so that a new one cannot run on the wrong GPU.
"""

PREFIXES = ("_cuda_", "_accelerator_", "_nccl_", "_graph_pool_handle")

DEVICE_SETTERS = """
    _accelerator_exchangeDevice _accelerator_maybeExchangeDevice _accelerator_setDeviceIndex
    _cuda_exchangeDevice _cuda_maybeExchangeDevice _cuda_setDevice
"""
STREAM_SETTERS = "_accelerator_setStream _cuda_setStream"
#: These start CUDA.
STREAM_GETTERS = """
    _accelerator_getStream _cuda_getCurrentRawStream _cuda_getCurrentStream _cuda_getDefaultStream
"""
#: These may read the current GPU, or visit another, but need no context on it.
NO_USE = """
    _accelerator_emptyCache _accelerator_emptyHostCache _accelerator_getDefaultGenerator
    _accelerator_getDeviceCapability _accelerator_hooks_get_current_device _cuda_canDeviceAccessPeer
    _cuda_cudaCachingAllocator_raw_delete _cuda_emptyCache _cuda_endAllocateToPool
    _cuda_endAllocateCurrentStreamToPool _cuda_getCheckpointState _cuda_getDevice
    _cuda_getMemoryFraction _cuda_getStreamFromExternal _cuda_isCurrentStreamCapturing
    _cuda_memorySnapshot _cuda_record_memory_history _cuda_record_memory_history_legacy
    _cuda_releasePool _cuda_setCheckpointPoolState _cuda_setMemoryFraction
    _cuda_tunableop_get_filename _cuda_tunableop_get_results
    _cuda_tunableop_get_rotating_buffer_size _cuda_tunableop_get_validators
    _cuda_tunableop_read_file
"""
#: Settings, statistics and facts. They have nothing to do with the current GPU, and get no hook.
_LEFT_ALONE = """
    _accelerator_getAccelerator _accelerator_getAllocatorSettings _accelerator_getDeviceStats
    _accelerator_hooks_device_count _accelerator_isAllocatorInitialized
    _accelerator_resetAccumulatedStats _accelerator_resetPeakStats _accelerator_setAllocatorSettings
    _cuda_attach_out_of_memory_observer _cuda_changeCurrentAllocator _cuda_createPythonAllocator
    _cuda_cudaCachingAllocator_is_enabled _cuda_cudaHostAllocator _cuda_customAllocator
    _cuda_getAllocator _cuda_getAllocatorBackend _cuda_getArchFlags _cuda_getCompiledVersion
    _cuda_getCublasLtWorkspaceSize _cuda_getCublasWorkspaceSize _cuda_getDeviceCount
    _cuda_getHipblasltVersion _cuda_getMemoryMetadata _cuda_get_conv_benchmark_empty_cache
    _cuda_get_cudnn_benchmark_limit _cuda_get_sync_debug_mode _cuda_hasPrimaryContext
    _cuda_hostMemoryStats _cuda_isHistoryEnabled _cuda_isInBadFork _cuda_memoryMetadataSupported
    _cuda_memoryStats _cuda_resetAccumulatedHostMemoryStats _cuda_resetAccumulatedMemoryStats
    _cuda_resetCublasLtWorkspaceSize _cuda_resetCublasWorkspaceSize _cuda_resetPeakHostMemoryStats
    _cuda_resetPeakMemoryStats _cuda_setCublasLtWorkspaceSize _cuda_setCublasWorkspaceSize
    _cuda_setMemoryMetadata _cuda_set_cudnn_benchmark_limit _cuda_set_sync_debug_mode
    _cuda_record_untuned_is_enabled _cuda_tunableop_clear_all _cuda_tunableop_enable
    _cuda_tunableop_get_cublaslt_requested_algo_count _cuda_tunableop_get_max_tuning_duration
    _cuda_tunableop_get_max_tuning_iterations _cuda_tunableop_is_enabled
    _cuda_tunableop_pop_dynamic_dims_mask _cuda_tunableop_push_dynamic_dims_mask
    _cuda_tunableop_set_cublaslt_requested_algo_count _cuda_tunableop_set_filename
    _cuda_tunableop_set_max_tuning_duration _cuda_tunableop_set_max_tuning_iterations
    _cuda_tunableop_set_numerical_check_tolerances _cuda_tunableop_set_rotating_buffer_size
    _cuda_tunableop_tuning_enable _cuda_tunableop_tuning_is_enabled
    _cuda_tunableop_wildcard_fallback_enable _cuda_tunableop_wildcard_fallback_is_enabled _cuda_init
    _nccl_version _nccl_version_suffix
"""
LEFT_ALONE = frozenset(_LEFT_ALONE.split())
