// What a back end's ops keep between calls, such as their scratch memory.
#pragma once

#include <memory>
#include <typeindex>
#include <unordered_map>

namespace tessera {

// One object of each type, made on first use. An op's folder can then keep state on a device whose
// class knows nothing of it.
class OpStates {
 public:
  template <class State, class Owner>
  State& get(Owner& owner) {
    std::shared_ptr<void>& state = states_[typeid(State)];
    if (!state) state = std::make_shared<State>(owner);
    return *static_cast<State*>(state.get());
  }

 private:
  std::unordered_map<std::type_index, std::shared_ptr<void>> states_;
};

}  // namespace tessera
