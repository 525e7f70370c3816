// A registry of a model that the test has loaded itself.
#pragma once

#include "server/model_registry.h"

namespace tessera {

class OneModel : public ModelRegistry {
 public:
  explicit OneModel(const ServedModel& model)
      : ModelRegistry({.list = [&model] {
          return std::vector{
              ListedModel{model.name, model.labels, std::make_shared<Loader>(model)}};
        }}) {
    load_now("");
  }

 private:
  struct Loader : ModelLoader {
    explicit Loader(const ServedModel& own) : model(ModelPtr(), &own) {}
    ModelPtr load() override { return model; }

    ModelPtr model;
  };
};

}  // namespace tessera
