"""The subset of the .ms schema that the importer reads, following ``mindspore-lite/schema/*.fbs``.

Fields are named for the parameters of the operator importers, so some names differ from those in the .fbs files.
"""

from graphkiln.frontends.common.flatbuffer_tables import Schema

_CONV_FIELDS = (
    "_ kernel_size:[i8] stride:[i8] dilation:[i8] pad_mode:i1 {} pad_list:[i8] _ group:i8 in_channel:i8 "
    "out_channel:i8 {}"
)
_ACTIVATION = "activation_type:i1"
_POOL_FIELDS = f"kernel_size:[i8] strides:[i8] pad:[i8] pad_mode:i1 round_mode:i1 _ whole:b1 {_ACTIVATION}"
_ARG_REDUCTION_FIELDS = "axis:i8 top_k:i8={} keep_dims:b1 out_max_value:b1"

_TABLES = {
    "MetaGraph": "_ version:str _ inputs:[u4] outputs:[u4] _ nodes:[CNode] tensors:[Tensor] subgraphs:[SubGraph] "
    "obfuscated:b1",
    "SubGraph": "name:str inputs:[u4] outputs:[u4] nodes:[u4] tensors:[u4]",
    "CNode": "name:str _ primitive:Primitive inputs:[u4] outputs:[u4] quant_type:i4",
    "Primitive": "kind:u1 attributes:union",
    "Tensor": "node_type:i4 data_type:i4 dims:[i4] format:i4 _ _ data:[u1] quantization:[QuantParam] clusters:[f4] "
    "name:str huffman:b1 compression:i4 external:[ExternalData]",
    "QuantParam": "scale:f8=1 zero_point:i4 _ _ _ bits:i4=8 inited:b1 var_corr:f4=1 mean_corr:f4",
    "ExternalData": "_ location:str offset:i8 length:i8=-1",
    "Rows": "rows:[Row]",
    "Row": "values:[i8]",
    # The attribute tables. The importer reads no attributes of an operator that is not listed.
    **dict.fromkeys(("AddFusion", "DivFusion", "MulFusion", "SubFusion"), _ACTIVATION),
    **dict.fromkeys(("Concat", "LogSoftmax", "OneHot", "Stack", "Unstack"), "axis:i8"),
    **dict.fromkeys(("ReverseV2", "Softmax", "Squeeze", "Unsqueeze"), "axis:[i8]"),
    **dict.fromkeys(("AvgPoolFusion", "MaxPoolFusion"), _POOL_FIELDS),
    **dict.fromkeys(("BatchNorm", "InstanceNorm"), "epsilon:f4"),
    **dict.fromkeys(("BatchToSpace", "BatchToSpaceND"), "block_shape:[i8] crops:Rows"),
    **dict.fromkeys(("SpaceToBatch", "SpaceToBatchND"), "block_shape:[i8] paddings:Rows"),
    "Activation": f"{_ACTIVATION} alpha:f4 min_val:f4 max_val:f4 approximate:b1",
    "ArgMaxFusion": _ARG_REDUCTION_FIELDS.format(1),
    "ArgMinFusion": _ARG_REDUCTION_FIELDS.format(0),
    "BroadcastTo": "shape:[i8]",
    "Clip": "max:f4 min:f4",
    "ConstantOfShape": "data_type:i8 value:[f4]",
    "Conv2DFusion": _CONV_FIELDS.format("", _ACTIVATION),
    "Conv2dTransposeFusion": _CONV_FIELDS.format("_", f"{_ACTIVATION} output_paddings:[i8]"),
    "Crop": "axis:i8 offsets:[i8]",
    "CumSum": "exclusive:b1 reverse:b1",
    "Custom": "type:str",
    "DepthToSpace": "block_size:i8 _ mode:str",
    "Eltwise": "mode:i1",
    "ExpFusion": "base:f4=-1 scale:f4=1 shift:f4",
    "Flatten": "axis:i8=1",
    "FullConnection": f"has_bias:b1 use_axis:b1 axis:i8 {_ACTIVATION}",
    "FusedBatchNorm": "epsilon:f4=0.0001",
    "GLU": "axis:i8=-1",
    "GRU": "bidirectional:b1",
    "L2NormalizeFusion": f"axis:[i8] epsilon:f4 {_ACTIVATION}",
    "LayerNormFusion": "begin_norm_axis:i8 epsilon:f4=0.00001 elementwise_affine:b1 begin_params_axis:i8",
    "LRN": "depth_radius:i8 bias:f4 alpha:f4 beta:f4",
    "LSTM": "bidirectional:b1 has_bias:b1 _ _ num_layers:i8 _ _ zoneout_cell:f4 zoneout_hidden:f4 proj_size:i8",
    "MatMulFusion": f"transpose_a:b1 transpose_b:b1 {_ACTIVATION}",
    "PadFusion": "paddings:Rows padding_mode:i1 constant_value:f4",
    "PowFusion": "scale:f4=1 shift:f4",
    "QuantDTypeCast": "src_t:i8 dst_t:i8 axis:i8",
    "Range": "_ start:i8 limit:i8 delta:i8=1",
    "ReduceFusion": "keep_dims:b1 mode:i1 reduce_to_end:b1 coeff:f4",
    "Resize": "_ method:i1 new_height:i8 new_width:i8 _ coordinate_transform_mode:i1 cubic_coeff:f4",
    "ReverseSequence": "seq_dim:i8 batch_dim:i8",
    "ScaleFusion": f"axis:i8 {_ACTIVATION}",
    "SliceFusion": "axes:[i8]",
    "SpaceToDepth": "block_size:i8",
    "Split": "output_num:i8 size_splits:[i8] axis:i8",
    "StridedSlice": "begin_mask:i8 end_mask:i8 ellipsis_mask:i8 new_axis_mask:i8 shrink_axis_mask:i8",
    "TileFusion": "dims:[i8]",
    "TopKFusion": "_ axis:i8 largest:i8",
}

_PRIMITIVE_TYPES = """
    Abs Activation ActivationGrad Adam AddFusion AdderFusion AddGrad AddN All ApplyMomentum ArgMaxFusion ArgMinFusion
    Assert Assign AssignAdd AudioSpectrogram AvgPoolFusion AvgPoolGrad BatchNorm BatchNormGrad BatchToSpace
    BatchToSpaceND BiasAdd BinaryCrossEntropy BinaryCrossEntropyGrad BiasAddGrad BroadcastTo Cast Ceil Clip Concat
    Attention Conv2DBackpropFilterFusion Conv2DBackpropInputFusion Conv2DFusion Conv2dTransposeFusion Cos
    ConstantOfShape Crop CustomExtractFeatures CustomNormalize CustomPredict DeConv2DGradFilter Depend DepthToSpace
    DetectionPostProcess DivFusion DivGrad Dropout DropoutGrad Elu Eltwise Equal EmbeddingLookupFusion ExpFusion
    ExpandDims FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel FftReal FftImag Flatten FlattenGrad Floor
    FloorDiv FloorMod Fill FullConnection FusedBatchNorm Gather GatherNd Greater GreaterEqual HashtableLookup
    InstanceNorm LayerNormFusion LeakyRelu Less LessEqual Log LogGrad LogicalAnd LogicalNot LogicalOr LpNormalization
    LRN LshProjection LSTM L2NormalizeFusion MatMulFusion Maximum MaximumGrad MaxPoolFusion MaxPoolGrad SwitchLayer Mfcc
    Minimum MinimumGrad Mod MulFusion MulGrad Neg NegGrad NotEqual NonMaxSuppression OneHot OnesLike PadFusion
    PartialFusion PowerGrad PowFusion PriorBox PReLUFusion QuantDTypeCast Rank Range Reciprocal RealDiv ReduceFusion
    Reshape Resize ReverseSequence ReverseV2 Rfft ROIPooling Round Rsqrt ScaleFusion ScatterNd SGD Shape
    SigmoidCrossEntropyWithLogits SigmoidCrossEntropyWithLogitsGrad Sin SkipGram SliceFusion SmoothL1Loss
    SmoothL1LossGrad Softmax SoftmaxCrossEntropyWithLogits SpaceToBatch SpaceToBatchND SpaceToDepth
    SparseSoftmaxCrossEntropyWithLogits SparseToDense Split Sqrt Squeeze Square SquaredDifference Stack StridedSlice
    SubFusion SubGrad Switch TensorListFromTensor TensorListGetItem TensorListReserve TensorListSetItem TensorListStack
    TileFusion TopKFusion Transpose Unique UnsortedSegmentSum Unsqueeze Unstack LSTMGrad Where ZerosLike Select
    ScatterNdUpdate GRU NonZero InvertPermutation Size RandomStandardNormal CropAndResize Erf StridedSliceGrad IsFinite
    LinSpace UniformReal AbsGrad RsqrtGrad SqrtGrad LayerNormGrad ResizeGrad Splice LogSoftmax Call Custom CumSum
    SplitWithOverlap GenOP RaggedRange GLU TensorArray TensorArrayRead TensorArrayWrite Affine AllGather ReduceScatter
    DynamicQuant LSTMGradData LSTMGradWeight RandomNormal NLLLoss NLLLossGrad FormatTranspose GatherD GroupNormFusion
    Log1p TensorScatterAdd SparseFillEmptyRows SparseReshape SparseSegmentSum ScatterElements Triu Tril AdamWeightDecay
    FillV2
"""
#: The members of the `PrimitiveType` union, whose codes start at 1.
OPERATOR_NAMES = _PRIMITIVE_TYPES.split()
SCHEMA = Schema(_TABLES, dict(enumerate(OPERATOR_NAMES, 1)))
