// The list of ops. An op is a struct of its arguments, with a `kName` for timings.
//
// Each back end defines execute() for every op here, and workspace_size() for every query, in the
// op's own folder. One that is missing is a link error.
#pragma once

#include <variant>

#include "kernels/attention/ops.h"
#include "kernels/collective/ops.h"
#include "kernels/encoder/ops.h"
#include "kernels/gemm/ops.h"
#include "kernels/hyper_connections/gated_ops.h"
#include "kernels/hyper_connections/ops.h"
#include "kernels/linear_attention/mamba_ops.h"
#include "kernels/linear_attention/ops.h"
#include "kernels/moe/ops.h"
#include "kernels/norm/ops.h"
#include "kernels/sampling/ops.h"
#include "kernels/sparse_attention/block_ops.h"
#include "kernels/sparse_attention/compressor_ops.h"
#include "kernels/speculative/ops.h"

namespace tessera {

// clang-format off
using Op = std::variant<
    RmsNormOp, AddNormedOp, AddBiasOp, ActivateOp, SquaredReluOp, GateOp, SoftCapOp, GatherRowsOp,
    ToActivationsOp, FromActivationsOp,
    GemmOp, GatedGemmOp, NormGemmOp, NormGatedGemmOp, EmbedOp,
    RopeCacheOp, AttentionOp, RopeAttentionOp, RopeCacheLatentOp,
    RopeTableOp, CacheKeysOp, RopeQueriesOp, SelectRowsOp,
    PoolKeysOp, SelectBlocksOp, ListKeysOp,
    MoeRouteOp, MoeExpertsOp, MoeOp,
    DeltaNetOp, ShortConvOp, MambaOp,
    HcMixOp, HcMergeOp, GatedHcMixOp, GatedHcMergeOp, NgramOp,
    LayerNormOp, BiasGemmOp, EncoderAttentionOp, AddPositionsOp, MeanPoolOp, EmbeddingBagOp,
    AffineOp, PixelsOp, AddOp,
    SampleOp, VerifyOp,
    PlaceDraftsOp, KeepHiddenOp, MtpInputOp, CopyColumnsOp,
    BlockConvolutionOp, MultiplyOp, KeepTopLogitsOp, MapVocabularyOp,
    AllReduceOp, AllGatherOp, SumActivationsOp>;
// clang-format on

// The shapes from which a back end sizes the workspace of an op that needs one.
using WorkspaceQuery = std::variant<DeltaNetWorkspace, GatedHcWorkspace>;

}  // namespace tessera
