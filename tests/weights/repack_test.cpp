// Matrices that the quantisers themselves packed: see make_packed_matrices.py.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "kernels/device/thread_pool.h"
#include "tests/weights/scratch.h"
#include "weights/model_files.h"

namespace tessera {
namespace {

const std::filesystem::path kData = "tests/weights/data";

// Bounds on a weight's error, as shares of the largest weight in its row.
constexpr float kF16 = 0x1p-11F;            // A scale is rounded to f16.
constexpr float kMinimum = 3 * kF16;        // So is a minimum.
constexpr float kInt8 = 1.0F / 254 + kF16;  // Half a step of Q8_0.
constexpr float kBf16 = 0x1p-8F;            // compressed-tensors reads FP4 back as bf16.
constexpr float kSubnormal = 0x1p-8F;       // NVFP4's scale for 256 weights may be one in f16.

struct Case {
  const char* name;
  TensorType type;
  float error;
};

std::vector<float> row_of(const StoredTensor& tensor, int row) {
  std::vector<float> values(tensor.shape.back());
  decode_row({tensor.type, row + 1, static_cast<int>(values.size()), tensor.data}, row,
             values.data());
  return values;
}

void check_rows(const ModelFiles& files, const std::string& name, const std::string& expected_name,
                const std::vector<int>& rows, const Case& wanted) {
  CAPTURE(std::string(wanted.name));
  const StoredTensor* tensor = files.find(name);
  REQUIRE(tensor != nullptr);
  CHECK(tensor->type == wanted.type);
  cpu::ThreadPool pool(2);
  for (int i = 0; i < std::ssize(rows); ++i) {
    files.repack(tensor->data + tensor->bytes - 1, i == 0 ? &pool : nullptr);
    const std::vector<float> actual = row_of(*tensor, rows[i]);
    files.release_repacked();
    const std::vector<float> expected = row_of(*files.find(expected_name), i);
    REQUIRE(actual.size() == expected.size());
    const float largest =
        std::abs(std::ranges::max(expected, {}, [](float x) { return std::abs(x); }));
    REQUIRE(largest > 0);
    const auto is_close = [&](float a, float b) {
      return std::abs(a - b) <= wanted.error * largest;
    };
    CHECK(std::ranges::equal(actual, expected, is_close));
  }
}

std::string refusal_of(const std::filesystem::path& folder) {
  try {
    const ModelFiles files(folder);
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "accepted";
}

TEST_CASE("each quantiser's safetensors become the nearest type") {
  using enum TensorType;
  for (const Case& own : {Case{"gptq-4", Q4_0, 0},
                          {"gptq-8", Q8_0, 0},
                          {"gptq-2-asymmetric", Q4_0, 0},
                          {"gptq-v2-asymmetric", Q4_1, kF16},
                          {"gptq-reordered", Q8_0, kInt8},
                          {"awq", Q4_1, kF16},
                          {"w4a16", Q4_0, kF16},
                          {"w4a16-asymmetric", Q4_1, kMinimum},
                          {"w8a8", Q8_0, kF16},
                          {"fp8-tensor", FP8, 0},
                          {"fp8-channel", FP8, 0},
                          {"fp8-block", FP8, 0},
                          {"fp8-block-e8m0", Q8_0, kInt8},
                          {"mxfp4", MXFP4, 0},
                          {"nvfp4", Q6_K, kSubnormal + kBf16},
                          {"nvfp4-modelopt", Q6_K, kSubnormal}}) {
    const ModelFiles files(kData / own.name);
    check_rows(files, "m.weight", "expected", {1, 30}, own);
    CHECK(files.tensors().size() == 2);
    CHECK(files.originals().size() > 2);
  }
}

TEST_CASE("GGUF's ternary, binary and NVFP4 tensors become the nearest type") {
  using enum TensorType;
  const ModelFiles files(kData / "types.gguf");
  for (const Case& own : {Case{"TQ1_0", Q2_0, 0},
                          {"TQ2_0", Q2_0, 0},
                          {"Q1_0", Q2_0, 0},
                          {"NVFP4", Q6_K, 0},
                          {"narrow", Q8_0, kInt8}}) {
    const std::string name = own.name;
    check_rows(files, name + ".weight", name + ".expected", {0, 1}, own);
  }
  CHECK(files.tensors().size() == 10);
}

TEST_CASE("a quantised folder that would be misread is refused by name") {
  const test::ScratchFolder folder;
  const auto with_config = [&](const std::string& settings) {
    folder.write("config.json", R"({"quantization_config": )" + settings + "}");
    return refusal_of(folder.path());
  };
  const auto with_header = [&](const char* name, const std::string& from, const std::string& to) {
    std::string bytes(MappedFile(kData / name / "model.safetensors").text());
    folder.write("model.safetensors", bytes.replace(bytes.find(from), from.size(), to));
    return with_config(R"({"quant_method": "gptq"})");
  };
  const auto mentions = [](const std::string& refusal, const char* cause) {
    CHECK_MESSAGE(refusal.find(cause) != std::string::npos, refusal);
  };
  mentions(with_header("gptq-4", "qzeros", "qzerox"), "\"m.qzeros\" is missing");
  mentions(with_header("gptq-4", "[2,32]", "[32,2]"), "does not fit its matrix");
  mentions(with_header("fp8-block", "_scale_inv", "_other_one"), "is F8_E4M3, in a quantisation");
  mentions(with_header("mxfp4", "[32,8]", "[8,32]"), "as MXFP4 or as NVFP4");
  mentions(with_header("nvfp4-modelopt", "scale_2", "scale_3"), "weight_scale_2\" is missing");
  mentions(with_config(R"({"quant_method": "bitsandbytes"})"), "quant_method is \"bitsandbytes\"");
  mentions(with_config(R"({"quant_method": "awq", "version": "gemv"})"), "version is \"gemv\"");
  mentions(with_config(R"({"quant_method": "gptq", "checkpoint_format": "marlin"})"), "marlin");
  mentions(with_config(R"({"quant_method": "compressed-tensors", "transform_config": {"a": 1}})"),
           "transform_config is set");
}

}  // namespace
}  // namespace tessera
