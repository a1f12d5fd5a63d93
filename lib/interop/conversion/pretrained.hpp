// A folder that Hugging Face's from_pretrained opens.
#pragma once

#include "interop/conversion/origin.hpp"
#include "interop/export/export.hpp"

namespace dscheckpoint::interop {

// A model's tensors under its own names, with no state. `files` has the config and the tokenizer,
// if they lie beside the weights.
struct Model {
  Derivation derivation;
  std::string stem = "model"; // of the weights' file names
};

// Finds the model in a checkpoint of any kind. The options' `only` and `strip_prefix` say where it
// is, if that cannot be told.
Model find_model(aio::Context& context, const Origin& origin, const ConvertOptions& options,
                 const Unknown& unknown);

Export plan_pretrained(aio::Context& context, Model model, const ConvertOptions& options);

} // namespace dscheckpoint::interop
