// A small vocabulary that has the tags of every family, flagged as their GGUF files flag them.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <string_view>

#include "text/tokenizer/vocabulary.h"

namespace tessera {

inline Vocabulary tagged_vocabulary() {
  Vocabulary vocabulary{.alphabet = Alphabet::Characters, .byte_fallback = true};
  const auto add = [&](std::string spelling) {
    vocabulary.tokens.push_back(std::move(spelling));
    return static_cast<Token>(vocabulary.tokens.size()) - 1;
  };
  for (int byte = 0; byte < 256; ++byte) add(fmt::format("<0x{:02X}>", byte));
  add("▁");
  for (const char* tag :
       {"<bos>", "<eos>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>",
        "<|eot_id|>", "<|turn>", "<turn|>", "<|tool>", "<tool|>", "<|think|>",
        "<｜end▁of▁sentence｜>", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>",
        "<|tool_call_start|>", "<|tool_call_end|>"})
    vocabulary.added.push_back({.id = add(tag), .control = true});
  for (const char* tag : {"<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call>",
                          "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|\"|>",
                          "<|channel>", "<channel|>", "<｜User｜>", "<｜Assistant｜>", "｜DSML｜"})
    vocabulary.added.push_back({.id = add(tag)});
  vocabulary.bos = vocabulary.added[0].id;
  vocabulary.eos = vocabulary.added[1].id;
  return vocabulary;
}

inline Token id_of(const Vocabulary& vocabulary, std::string_view spelling) {
  return std::ranges::find(vocabulary.tokens, spelling) - vocabulary.tokens.begin();
}

}  // namespace tessera
