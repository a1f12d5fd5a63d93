// What a conversion's source path stands for: a checkpoint in any format, a step of a run, or a tag
// of DeepSpeed's.
#pragma once

#include "checkpoint/derive/derivation.hpp"
#include "dscheckpoint/convert.hpp"
#include "interop/open/open.hpp"

namespace dscheckpoint::interop {

using checkpoint::Derivation;
using checkpoint::DerivedFile;
using checkpoint::DerivedTensor;

struct Origin {
  store::Place place;
  std::vector<std::string> names; // sorted; only of a folder that is no checkpoint of ours
  std::string tag = {}; // the folder in `place` that DeepSpeed has saved last, if that is meant

  [[nodiscard]] bool has(std::string_view name) const {
    return std::ranges::binary_search(names, name);
  }
  [[nodiscard]] store::Place chosen() const { return tag.empty() ? place : place / from_utf8(tag); }
  // The file in which a loader would look for a model's weights.
  [[nodiscard]] std::optional<std::string> weights_file() const;
};

Origin origin_at(aio::Context& context, const store::Place& place); // takes the place as it is
// `step` is as in ConvertOptions. With a `count` above 0 the path must be a run, and the steps
// before that step come first. With `prefers_steps`, weights that lie beside a run's steps do not
// count.
std::vector<Origin> find_origins(aio::Context& context, const aio::Path& typed,
                                 const std::string& step, std::uint64_t count, bool prefers_steps);
// A checkpoint in a folder that holds a run's steps or a model's weights would hide those from
// every later read, so this refuses such a destination.
void check_nothing_hidden(aio::Context& context, const store::Place& destination);

inline constexpr std::uint64_t most_small_file_bytes = std::uint64_t{128} << 20;
// Reads a small file, checked against any checksum that covers it.
std::string read_source_file(aio::Context& context, const store::Place& path);
// The tag that the file `latest` in the folder names.
std::string latest_tag(aio::Context& context, const store::Place& folder);

// Warns if it is a pruned step.
Derivation derive_from(aio::Context& context, const store::Place& place, const Unknown& unknown);

} // namespace dscheckpoint::interop
