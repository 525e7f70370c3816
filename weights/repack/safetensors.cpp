// Quantised safetensors. A matrix's format shows in its tensors' names, types and shapes, since one
// folder may mix several. quantization_config adds only what they cannot show.
#include <algorithm>
#include <cstring>

#include "kernels/quant/blocks.h"
#include "weights/formats.h"
#include "weights/repack/repacker.h"
#include "weights/repack/rows.h"

namespace tessera::repack {
namespace {

using nlohmann::json;
using Shape = std::vector<int64_t>;

constexpr int64_t kUsualBlock = 128;

// tessera keeps activations and the KV cache more precisely than these scales would.
constexpr std::string_view kUnusedScales[] = {"input_scale",      "input_global_scale",
                                              "input_zero_point", "activation_scale",
                                              "q_scale",          "k_scale",
                                              "v_scale",          "kv_scale"};

// Null if it is absent.
const json& member(const json& object, const char* key) {
  static const json absent;
  const auto entry = object.find(key);
  return entry == object.end() ? absent : *entry;
}

std::string text_of(const json& object, const char* key) {
  const json& value = member(object, key);
  return value.is_string() ? value.get<std::string>() : "";
}

const json& settings_of(const FileContents& contents) {
  const json& own = member(contents.metadata, "quantization_config");
  return own.is_null() ? member(member(contents.metadata, "text_config"), "quantization_config")
                       : own;
}

bool stores_zeros_less_one(const json& settings) {
  if (text_of(settings, "quant_method").ends_with("auto-round"))
    return text_of(settings, settings.contains("packing_format") ? "packing_format" : "backend")
        .ends_with("auto_gptq");
  return text_of(settings, "checkpoint_format") != "gptq_v2" &&
         text_of(settings, "format") != "gptq_v2";
}

// How many weights share a scale along an axis, where the last block may be short. 0 if none fits.
int64_t block_size(int64_t weights, int64_t scales, const json& stated) {
  const int64_t usual = stated.is_number_unsigned() && stated > 0 && stated < INT32_MAX
                            ? stated.get<int64_t>()
                            : kUsualBlock;
  if ((weights + usual - 1) / usual == scales) return usual;
  return weights % scales == 0 ? weights / scales : 0;
}

// E4M3 weights, with a scale for the tensor, for each row or for each block. They may be a stack of
// experts.
void repack_fp8(Repacker& repacker, const StoredTensor& weights, const StoredTensor& scales,
                const json& settings) {
  repacker.check(weights.shape.size() >= 2, weights, "is not a matrix");
  const size_t rank = weights.shape.size();
  const int64_t rows = weights.shape[rank - 2], cols = weights.shape[rank - 1];
  Shape grid = scales.shape;
  grid.resize(std::max(grid.size(), rank), 1);
  const json& stated = member(settings, "weight_block_size");
  const bool has_block = stated.is_array() && stated.size() == 2;
  const int64_t height = block_size(rows, grid[rank - 2], has_block ? stated[0] : json());
  const int64_t width = block_size(cols, grid[rank - 1], has_block ? stated[1] : json());
  repacker.check(grid.size() == rank && height > 0 && width > 0 &&
                     std::equal(grid.begin(), grid.end() - 2, weights.shape.begin()),
                 scales, "does not fit its matrix");

  constexpr int kBlock = kFp8Type.block_weights;
  const TensorType type =
      cols % kBlock == 0 && width % kBlock == 0 ? TensorType::FP8 : type_for_floats(cols);
  const auto write = [=, data = weights.data, factors = Floats(scales)](int64_t row, uint8_t* out) {
    const int64_t first = (row / rows * grid[rank - 2] + row % rows / height) * grid[rank - 1];
    if (type == TensorType::FP8) {
      for (int64_t start = 0; start < cols; start += kBlock, out += kFp8Type.block_bytes)
        write_fp8(data + row * cols + start, factors[first + start / width], out);
      return;
    }
    std::vector<float> values(cols);
    for (int64_t start = 0; start < cols; start += width) {
      const float factor = factors[first + start / width];
      for (int64_t col = start; col < std::min(cols, start + width); ++col)
        values[col] = formats::e4m3_to_float(data[row * cols + col]) * factor;
    }
    write_floats(type, values, out);
  };
  repacker.add({weights.name, type, weights.shape, nullptr, 0, "FP8"}, write);
}

std::vector<uint8_t> adjacent_nibbles(const uint8_t* data, int64_t row, int64_t cols) {
  std::vector<uint8_t> codes(cols);
  for (int64_t i = 0; i < cols; ++i) codes[i] = data[(row * cols + i) / 2] >> (i % 2 * 4) & 15;
  return codes;
}

void write_mxfp4_row(const uint8_t* codes, const uint8_t* scales, int64_t row, int64_t groups,
                     uint8_t* out) {
  constexpr int kBlockBytes = traits_of(TensorType::MXFP4).block_bytes;
  const std::vector<uint8_t> own = adjacent_nibbles(codes, row, groups * kGroupSize);
  for (int64_t g = 0; g < groups; ++g, out += kBlockBytes)
    write_mxfp4(&own[g * kGroupSize], scales[row * groups + g], out);
}

// ModelOpt stores the factor, and compressed-tensors its reciprocal.
float nvfp4_factor(Repacker& repacker, const StoredTensor& codes, const std::string& stem) {
  const StoredTensor* reciprocal = repacker.take(stem + "weight_global_scale");
  const StoredTensor& stored =
      reciprocal != nullptr ? *reciprocal : repacker.require(stem + "weight_scale_2", codes);
  repacker.check(stored.elements() == 1, stored, "must be one number");
  return reciprocal != nullptr ? 1 / Floats(stored)[0] : Floats(stored)[0];
}

// E2M1 codes: NVFP4 if their scales are E4M3, and otherwise MXFP4.
void repack_fp4(Repacker& repacker, const StoredTensor& codes, const StoredTensor& scales,
                const std::string& stem) {
  repacker.check(codes.shape.size() == 2, codes, "is not a matrix");
  const int64_t rows = codes.shape[0], cols = 2 * codes.shape[1];
  const bool nvfp4 = scales.source == "F8_E4M3";
  const int group = nvfp4 ? kNvfp4Group : kGroupSize;
  const int64_t groups = cols / group;
  repacker.check(!scales.source.empty() && cols % group == 0 && scales.shape == Shape{rows, groups},
                 scales, "does not fit its matrix, as MXFP4 or as NVFP4");
  const uint8_t* data = codes.data;
  const uint8_t* bytes = scales.data;
  if (nvfp4) {
    const float factor = nvfp4_factor(repacker, codes, stem);
    return repacker.add({stem + "weight", type_for_nvfp4(cols), {rows, cols}, nullptr, 0, "NVFP4"},
                        [=](int64_t row, uint8_t* out) {
                          write_nvfp4(adjacent_nibbles(data, row, cols), bytes + row * groups,
                                      factor, out);
                        });
  }
  repacker.add({stem + "weight", TensorType::MXFP4, {rows, cols}, nullptr, 0, "MXFP4"},
               [=](int64_t row, uint8_t* out) { write_mxfp4_row(data, bytes, row, groups, out); });
}

// In gpt-oss's gate_up_proj, the gate's and up's rows alternate. This gives the stored row for each
// of a stack of experts, once each expert's gate comes first.
int64_t alternating_row(int64_t row, int64_t rows) {
  const int64_t own = row % rows;
  return row - own + own % (rows / 2) * 2 + own / (rows / 2);
}

// gpt-oss's MXFP4: codes are [expert, output, group, 16], and scales [expert, output, group].
void repack_expert_blocks(Repacker& repacker, const StoredTensor& codes) {
  const std::string name = codes.name.substr(0, codes.name.rfind('_'));
  const StoredTensor& scales = repacker.require(name + "_scales", codes);
  repacker.take(codes.name);
  repacker.check(codes.source == "U8" && codes.shape.size() == 4 && codes.shape[1] % 2 == 0 &&
                     codes.shape[3] == kGroupSize / 2,
                 codes, "is not a stack of MXFP4 matrices");
  const int64_t count = codes.shape[0], rows = codes.shape[1], groups = codes.shape[2];
  repacker.check(!scales.source.empty() && scales.shape == Shape{count, rows, groups}, scales,
                 "does not fit its matrix");
  const bool alternate = name.ends_with("gate_up_proj");
  repacker.add({name, TensorType::MXFP4, {count, rows, groups * kGroupSize}, nullptr, 0, "MXFP4"},
               [=, data = codes.data, bytes = scales.data](int64_t row, uint8_t* out) {
                 write_mxfp4_row(data, bytes, alternate ? alternating_row(row, rows) : row, groups,
                                 out);
               });
}

// Qwen3-VL's published experts are [expert, input, output], and transformers 5 saves them either
// way. gpt-oss's are always so, unless they are MXFP4.
void transpose_experts(Repacker& repacker, const StoredTensor& down, const std::string& stem,
                       bool is_gpt_oss) {
  const StoredTensor& gate_up = repacker.require(stem + "gate_up_proj", down);
  repacker.take(down.name);
  for (const StoredTensor* tensor : {&gate_up, &down}) {
    repacker.check(tensor->shape.size() == 3 && tensor->source.empty(), *tensor,
                   "must be a stack of matrices of floats");
    const int64_t cols = tensor->shape[1], rows = tensor->shape[2];
    const bool alternate = is_gpt_oss && tensor == &gate_up;
    repacker.check(!alternate || rows % 2 == 0, *tensor, "must have an even number of outputs");
    const int size = traits_of(tensor->type).block_bytes;
    repacker.add(
        {tensor->name, tensor->type, {tensor->shape[0], rows, cols}, nullptr, 0, "transposed"},
        [=, data = tensor->data](int64_t row, uint8_t* out) {
          if (alternate) row = alternating_row(row, rows);
          for (int64_t col = 0; col < cols; ++col)
            std::memcpy(out + col * size,
                        data + ((row / rows * cols + col) * rows + row % rows) * size, size);
        });
  }
}

bool has_transposed_experts(const StoredTensor& down, const json& config) {
  const json& hidden_size = member(member(config, "text_config"), "hidden_size");
  return text_of(config, "model_type") == "qwen3_vl_moe" && down.shape.size() == 3 &&
         hidden_size == down.shape[2] && hidden_size != down.shape[1];
}

// Early GPTQ files give every matrix a bias.
bool is_idle_bias(const StoredTensor& tensor) {
  const auto ends_with = [&](const char* end) { return tensor.name.ends_with(end); };
  return std::ranges::any_of(
             std::array{"o_proj.bias", "gate_proj.bias", "up_proj.bias", "down_proj.bias"},
             ends_with) &&
         std::all_of(tensor.data, tensor.data + tensor.bytes,
                     [](uint8_t byte) { return byte == 0; });
}

// transformers' name, compressed-tensors' and ModelOpt's, or DeepSeek's.
const StoredTensor* take_scales(Repacker& repacker, const StoredTensor& codes,
                                const std::string& stem) {
  for (const std::string& name :
       {codes.name + "_scale_inv", codes.name + "_scale", stem + "weight_scale", stem + "scale"})
    if (const StoredTensor* scales = repacker.take(name)) return scales;
  return nullptr;
}

}  // namespace

void check_quantisation(const FileContents& contents) {
  const json& settings = settings_of(contents);
  if (settings.is_null()) return;
  const auto require = [&](bool holds, const char* key) {
    if (!holds)
      refuse(contents.path / "config.json",
             "quantization_config.{} is {}, which is not supported; {}", key,
             member(settings, key).is_structured() ? "set" : quote(text_of(settings, key)),
             kSupportedQuantisations);
  };
  const auto require_one_of = [&](const char* key, std::initializer_list<std::string_view> names) {
    require(std::ranges::count(names, text_of(settings, key)) > 0, key);
  };
  if (!settings.contains("quant_algo"))  // ModelOpt's, which may name no method.
    require_one_of("quant_method", {"gptq", "awq", "auto-round", "intel/auto-round",
                                    "compressed-tensors", "fp8", "modelopt", "mxfp4"});
  require_one_of("checkpoint_format", {"", "gptq", "gptq_v2", "gemm"});
  if (text_of(settings, "quant_method") == "awq") require_one_of("version", {"", "gemm", "GEMM"});
  require(member(settings, "transform_config").empty(), "transform_config");  // Rotated weights.
}

void repack_safetensors(FileContents& contents) {
  const json& settings = settings_of(contents);
  const bool is_gpt_oss = text_of(contents.metadata, "model_type") == "gpt_oss";
  Repacker repacker(contents);
  repack_integers(repacker, stores_zeros_less_one(settings));
  for (const StoredTensor& tensor : contents.tensors) {
    const std::string stem = tensor.name.substr(0, tensor.name.rfind('.') + 1);
    const std::string leaf = tensor.name.substr(stem.size());
    if (!settings.is_null() && is_idle_bias(tensor)) repacker.take(tensor.name);
    if (std::ranges::count(kUnusedScales, leaf) > 0) repacker.take(tensor.name);
    if (leaf == "down_proj" && (is_gpt_oss || has_transposed_experts(tensor, contents.metadata)))
      transpose_experts(repacker, tensor, stem, is_gpt_oss);
    if (leaf.ends_with("_proj_blocks")) {
      repack_expert_blocks(repacker, tensor);
      continue;
    }
    const bool int8 = tensor.source == "I8" && contents.index_of.contains(stem + "weight_scale");
    if (tensor.source.empty() || int8 || leaf.find("scale") != std::string::npos) continue;
    const StoredTensor* scales = take_scales(repacker, tensor, stem);
    if (scales == nullptr) continue;
    repacker.take(tensor.name);
    if (tensor.source == "F8_E4M3")
      repack_fp8(repacker, tensor, *scales, settings);
    else
      repack_fp4(repacker, tensor, *scales, stem);
  }
  repacker.finish();
}

}  // namespace tessera::repack
