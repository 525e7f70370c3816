// Reads a tool call in any family's syntax, and gives its arguments as JSON while they are written.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "text/reply/cursor.h"
#include "text/reply/json_reader.h"
#include "text/reply/syntax.h"
#include "text/reply/tagged_reader.h"

namespace tessera::reply {

struct CallOptions {
  const nlohmann::ordered_json& tools;  // JSON schemas by the tools' names.
  bool after_trigger = false;
  bool any_name = false;  // False: a call to a tool that is not in `tools` is malformed.
  bool exact = false;     // A grammar has made the text, so nothing in it is a slip.
};

class CallReader {
 public:
  // Reads from the syntax's `opening` as far as it takes to tell a call from prose about one: the
  // name, and the start of the arguments. It is one step.
  CallReader(Cursor& in, const CallSyntax& syntax, const CallOptions& options);
  // For a call whose name has been read.
  CallReader(Cursor& in, const CallSyntax& syntax, std::string name, const CallOptions& options);

  const std::string& name() const { return name_; }
  const std::string& first_piece() const { return first_piece_; }  // Never empty.

  // The next piece of the arguments, perhaps empty. Their closing brace comes only with done(), so
  // those of a call that is cut off or malformed are never valid JSON.
  std::string step(Cursor& in);
  bool done() const { return done_; }

 private:
  void read_json_head(Cursor& in, const CallOptions& options);
  void read_name(Cursor& in, const CallOptions& options);
  void read_members(Cursor& in, const CallOptions& options);
  void set_name(std::string name, const CallOptions& options);
  void skip_label(Cursor& in, const std::string& key) const;
  void begin_object(Cursor& in, bool exact);
  void begin_keywords(Cursor& in, bool exact);
  void read_end(Cursor& in) const;

  const CallSyntax* syntax_;
  const nlohmann::ordered_json* parameters_;  // The tool's schema.
  std::string name_;
  std::string first_piece_ = "{";
  // At most one of these three holds. With none, the arguments have been read.
  bool in_one_piece_ = false;
  std::optional<JsonReader> object_;
  std::optional<TaggedReader> tagged_;
  bool done_ = false;
};

}  // namespace tessera::reply
