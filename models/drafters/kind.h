// The kinds of neural drafter, and which of them a file holds.
#pragma once

#include <cstdint>
#include <optional>

namespace tessera {

class ModelFiles;

// A DSpark drafter is a DFlash one whose first row predicts a draft too.
enum class DrafterKind : uint8_t { kMtp, kModel, kDFlash, kDSpark, kEagle3 };

// In the order in which a repository is searched for them.
inline constexpr DrafterKind kDrafterKinds[] = {DrafterKind::kMtp, DrafterKind::kDFlash,
                                                DrafterKind::kDSpark, DrafterKind::kEagle3,
                                                DrafterKind::kModel};

const char* type_name(DrafterKind kind);  // As --spec-type has it.

// As far as its settings tell: nothing for a model, or for an MTP head that has its model's.
// Refuses the kinds that tessera lacks.
std::optional<DrafterKind> declared_kind(const ModelFiles& files);

}  // namespace tessera
