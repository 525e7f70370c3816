// How byte-level models cut text into words. GGUF holds only a name for these rules.
#pragma once

#include <array>
#include <string_view>

namespace tessera {

inline constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

inline constexpr std::string_view kLlama3Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

inline constexpr std::string_view kQwen2Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

inline constexpr std::string_view kQwen35Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
    R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

inline constexpr std::string_view kTekkenWords =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

inline constexpr std::string_view kGpt4oWords =
    R"((?:[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*))"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

inline constexpr std::string_view kDeepSeek3Words =
    R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+)"
    R"(| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

struct PreTokenizer {
  std::array<std::string_view, 8> names;  // Values of tokenizer.ggml.pre.
  std::array<std::string_view, 5> splits;
  bool nfc = false;
  bool ignore_merges = false;
  bool add_bos = false;  // For a file that does not say.
};

inline constexpr PreTokenizer kPreTokenizers[] = {
    {.names = {"gpt-2", "default", "phi-2", "exaone4", "gigachat", "mellum", "a.x-4.0"},
     .splits = {kGpt2Words}},
    {.names = {"smollm", "starcoder", "refact"}, .splits = {R"(\p{N})", kGpt2Words}},
    {.names = {"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "lfm2",
               "midm-2.0"},
     .splits = {kLlama3Words},
     .ignore_merges = true,
     .add_bos = true},
    {.names = {"smaug-bpe", "dbrx", "glm4"}, .splits = {kLlama3Words}},
    {.names = {"minicpm5"}, .splits = {R"(\p{N}{1,3})", kLlama3Words}, .ignore_merges = true},
    {.names = {"qwen2", "deepseek-r1-qwen"}, .splits = {kQwen2Words}, .nfc = true},
    {.names = {"kormo", "megrez", "f2llmv2"}, .splits = {kQwen2Words}},
    {.names = {"laguna"}, .splits = {R"(\n+)", kQwen2Words}},
    {.names = {"qwen35"}, .splits = {kQwen35Words}, .nfc = true},
    {.names = {"tekken"}, .splits = {kTekkenWords}, .ignore_merges = true, .add_bos = true},
    {.names = {"gpt-4o", "minimax-m2"}, .splits = {kGpt4oWords}},
    {.names = {"deepseek-coder"},
     .splits = {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", "[\u0800-\u9FA5\uAC00-\uD7FF]+",
                R"(\p{N})"}},
    {.names = {"deepseek-v3", "joyai-llm"},
     .splits = {R"(\p{N}{1,3})", "[\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF]+", kDeepSeek3Words}},
};

}  // namespace tessera
