#include "interop/export/bucket_output.hpp"

#include "base/failure.hpp"
#include "format/checksum.hpp"
#include "format/names.hpp"
#include "interop/cover/cover.hpp"
#include "interop/export/output_writer.hpp"
#include "store/rival_weights.hpp"

#include <algorithm>

namespace dscheckpoint::interop {
namespace {

constexpr std::string_view draft_prefix = ".dscheckpoint-draft-";

// The name depends only on the path, so that the same export clears away what a kill has left.
std::string draft_of(const OutputFile& file) {
  return text("{}{}", draft_prefix, format::to_hex(format::checksum(bytes_of(file.path))));
}

bool completes_folder(const OutputFile* file) {
  constexpr std::array names{"config.json", "adapter_config.json", "trainer_state.json",
                             "random_states_0.pkl", "latest"};
  const std::string name = file->path.substr(file->path.rfind('/') + 1);
  return store::is_weights_index(name) || std::ranges::count(names, name) > 0;
}

[[noreturn]] void refuse_object(const store::Place& place, std::string cause,
                                bool overwrite_helps) {
  throw Error(Fault{.kind = ErrorKind::exists,
                    .cause = std::move(cause),
                    .operation = "write",
                    .path = to_utf8(place),
                    .advice = overwrite_helps ? "Choose another path, or ask to overwrite"
                                              : "Choose another path"});
}

void check_objects(aio::Context& context, const Export& what, const store::Place& folder,
                   bool owns_folder, bool overwrite) {
  const std::unique_ptr<store::Store> objects = store::open(context, folder);
  const auto is_draft = [](const std::string& name) { return name.starts_with(draft_prefix); };
  if (owns_folder && !overwrite && !std::ranges::all_of(objects->list(), is_draft)) {
    refuse_object(folder, "the folder exists and is not empty", true);
  }
  std::set<std::string> paths;
  for (const OutputFile& file : what.plan.files) {
    format::check_stored_path(file.path);
    paths.insert(file.path);
    const store::Place place = folder / from_utf8(file.path);
    if (!objects->status(file.path)) continue;
    const auto holds_it = [&](const store::Place& source) {
      return (to_utf8(place) + "/").starts_with(to_utf8(source) + "/");
    };
    if (std::ranges::any_of(what.sources, holds_it)) {
      refuse_object(place, "it is both a source and the destination", false);
    }
    const bool is_manifest = place == store::manifest_path(place.parent_path()) &&
                             starts_like_manifest(context, place.parent_path());
    if (is_manifest || find_cover(context, place))
      refuse_object(place, "it is part of a checkpoint", false);
    if (!overwrite) refuse_object(place, "it already exists", true);
  }
  store::check_no_rival_weights(context, folder, paths, "load", {});
}

} // namespace

void upload_outputs(aio::Context& context, const Export& what, const store::Place& folder,
                    bool overwrite, const std::function<void(const OutputFile&)>& on_uploaded) {
  check_objects(context, what, folder, what.is_folder, overwrite);
  const std::unique_ptr<store::Store> objects = store::open(context, folder);
  const auto upload = [&](const OutputFile& file, const std::string& name) {
    const auto staffing = context.staffing(UINT32_MAX, context.options().block_size_bytes);
    auto writer = objects->create(name, {.most_bytes = file.size_bytes,
                                         .exact = true,
                                         .depth = staffing.depth * staffing.workers,
                                         .on_failure = [](const Fault&) {}});
    produce_in_order(context, *what.source, file,
                     [&](std::uint64_t, auto bytes) { writer->append(bytes); });
    on_uploaded(file);
    return writer;
  };
  const auto confirm = [&] {
    what.source->confirm();
    check_objects(context, what, folder, false, overwrite); // the uploads may have taken long
  };
  const std::vector<OutputFile>& files = what.plan.files;
  if (files.size() == 1) {
    const auto writer = upload(files.front(), files.front().path);
    confirm();
    return writer->finish();
  }
  std::vector<const OutputFile*> begun;
  try {
    for (const OutputFile& file : files) {
      begun.push_back(&file);
      upload(file, draft_of(file))->finish();
    }
    confirm();
    const auto last =
        std::stable_partition(begun.begin(), begun.end(), std::not_fn(completes_folder));
    for (const OutputFile* file : std::span(last, overwrite ? begun.end() : last)) {
      objects->remove(file->path);
      if (objects->status(file->path))
        fail(ErrorKind::io, text("the old {} could not be removed", quote(file->path)));
    }
    for (const OutputFile* file : begun) objects->promote(draft_of(*file), file->path, true);
  } catch (const Error&) {
    for (const OutputFile* file : begun) objects->remove(draft_of(*file));
    throw;
  }
}

} // namespace dscheckpoint::interop
