// Makes a state tree from another. Each function takes a manifest's state, of which is_tree() must
// be true, and returns the new one. Values that were one object stay so.
#pragma once

#include "dscheckpoint/manifest.hpp"

#include <string_view>

namespace dscheckpoint::state {

// Is asked about a value's dotted name, and about a tensor's stored name too.
using Matches = std::function<bool(std::string_view name)>;

// As in the Python package's `only`, a match takes all that lies below it, and None keeps the place
// of a list's item that is left out. Returns none if nothing is left out.
std::optional<std::string> keep_values(const std::string& state, const Matches& matches);
std::optional<std::string> drop_values(const std::string& state, const Matches& matches);

// Moves each value whose dotted name starts with `prefix` to the root, under the rest of that name.
// Throws ErrorKind::usage if there is no such value, or if two would have one name.
std::string strip_prefix(const std::string& state, std::string_view prefix);

// Refuses the rest of a name that shows a mistake in the prefix.
void check_stripped(std::string_view prefix, std::string_view rest);

// What has become of a stored tensor.
struct Fate {
  std::optional<std::string> name; // none if it is gone, which only the base of a view may be
  bool is_cast = false;
  bool is_computed = false; // so it neither is a view any more, nor has one
  bool is_untied = false;   // so nothing that holds it is one object with anything else
};
std::string follow_tensors(const std::string& state,
                           const std::function<Fate(std::string_view name)>& fate_of);

// A dictionary of these tensors, by their names.
std::string flat_state(const std::vector<std::string>& names);

// The state of a Trainer's or Accelerate's checkpoint has an entry for each file of the framework
// but the safetensors files. This adds those, with the shards of a set as one. It returns none for
// any other checkpoint.
std::optional<std::string> with_weight_files(const Manifest& manifest);

} // namespace dscheckpoint::state
