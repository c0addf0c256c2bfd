"""ONNX Runtime's configuration entries, by what they mean for the packed cache.

Python cannot list the entries of a `SessionOptions`, only ask for them by name. A contract test
fails when ONNX Runtime gains a name that is not here.
"""

MODEL_FORMAT = "session.load_model_format"
USE_BYTES_DIRECTLY = "session.use_ort_model_bytes_directly"
USE_BYTES_FOR_INITIALIZERS = "session.use_ort_model_bytes_for_initializers"
BORROW_BUFFERS = "session.use_external_initializer_file_buffers_directly"

GRAPH_CHANGING = """
    mlas.disable_kleidiai mlas.kleidiai.conv_igemm_max_work mlas.nchwc_depthwise_sliding
    mlas.nchwc_pointwise_conv_max_input_channel_batch mlas.qnbit.force_fp32 mlas.use_lut_gemm
    mlas.enable_gemm_fastmath_arm64_bfloat16 ep.cpu.qmoe_deferred_scale
    optimization.constant_folding_max_output_size_in_bytes optimization.disable_specified_optimizers
    optimization.enable_cast_chain_elimination optimization.enable_gelu_approximation
    optimization.minimal_build_optimizations session.allow_released_opsets_only
    session.disable_aot_function_inlining session.disable_double_qdq_remover
    session.disable_prepacking session.disable_qdq_constant_folding session.disable_quant_qdq
    session.enable_dq_matmulnbits_fusion session.enable_quant_qdq_cleanup
    session.enable_saved_runtime_optimizations session.function_expansion_byte_limit
    session.function_expansion_node_limit session.graph_optimizations_loop_level
    session.kernel_dispatch_policy session.max_shape_override
    session.qdq_matmulnbits_accuracy_level session.qdq_matmulnbits_block_size
    session.qdqisint8allowed session.set_denormal_as_zero session.strict_shape_type_inference
    session.x64quantprecision
""".split()  # noqa: SIM905
"""These are part of a cache entry's key, and are set when it is built."""

UNCACHEABLE = """
    session.collect_node_memory_stats_to_file session.compile_only
    session.debug_layout_transformation session.gqa_value_layout session.layer_assignment_settings
    session.name_based_layer_assignment session.node_partition_config_file
    session.resource_cuda_partitioning_settings session.moe.offload.mode
    session.enable_moe_expert_counting session.enable_moe_expert_statistics
""".split()  # noqa: SIM905
"""These act on the graph as the user wrote it, so the model is loaded in place instead."""

RUN_TIME = """
    session.disable_cpu_ep_fallback session.disable_model_compile session.dynamic_block_base
    session.external_data_loader.chunk_bytes session.external_data_loader.min_size_bytes
    session.external_data_loader.pinned_memory_bytes session.external_data_loader.threads
    session.fail_on_suboptimal_compiled_model session.force_spinning_stop
    session.inter_op.allow_spinning session.inter_op.spin_backoff_max
    session.inter_op.spin_duration_us session.intra_op.allow_spinning
    session.intra_op.spin_backoff_max session.intra_op.spin_duration_us
    session.intra_op_thread_affinities session.prepack.enable_parallel
    session.record_ep_graph_assignment_info session.strict_workspace_verification
    session.use_device_allocator_for_initializers session.use_env_allocators
    session.use_memory_mapped_ort_model session.model_external_initializers_file_folder_path
    session.optimized_model_external_initializers_file_name
    session.optimized_model_external_initializers_min_size_in_bytes
    session.save_external_prepacked_constant_initializers session.save_model_format
    ep.context_enable ep.context_embed_mode ep.context_file_path
""".split()  # noqa: SIM905
"""These leave the graph alone. They are listed so that a pickled session keeps them."""

KNOWN = [
    *GRAPH_CHANGING,
    *UNCACHEABLE,
    *RUN_TIME,
    MODEL_FORMAT,
    USE_BYTES_DIRECTLY,
    USE_BYTES_FOR_INITIALIZERS,
    BORROW_BUFFERS,
]
