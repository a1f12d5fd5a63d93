// find_checkpoints(): the walk behind a recursive verify.
#include "aio/paths.hpp"
#include "base/text.hpp"
#include "checkpoint/directory.hpp"
#include "dscheckpoint/files.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"

#include <algorithm>

namespace dscheckpoint {
namespace {

// Other programs write a manifest.json too, so that name alone does not make a checkpoint.
bool holds_checkpoint(aio::Context& context, const aio::Path& folder,
                      const std::vector<std::string>& names) {
  if (std::ranges::any_of(
          names, [](const auto& name) { return format::parse_own_name(name).has_value(); })) {
    return true;
  }
  return std::ranges::find(names, format::manifest_name) != names.end() &&
         checkpoint::read_seal(context, folder).value_or("").starts_with(format::manifest_opening);
}

void search_folder(aio::Context& context, const aio::Path& folder, std::vector<aio::Path>& found,
                   std::vector<Fault>& faults) {
  const auto noting_faults = [&](const auto& work) {
    try {
      work();
    } catch (const Error& error) {
      faults.push_back(error.fault());
    }
  };
  context.report({"verify", 0, 0});
  std::vector<std::string> names;
  noting_faults([&] {
    names = aio::list_directory(context, folder);
    if (holds_checkpoint(context, folder, names)) found.push_back(folder);
  });
  for (const std::string& name : names) {
    if (format::parse_own_name(name)) continue;
    const aio::Path child = folder / from_utf8(name);
    std::optional<aio::FileStatus> status;
    noting_faults([&] { status = aio::status_if_present(context, child, aio::Links::keep); });
    if (status && status->type == aio::FileType::directory) {
      search_folder(context, child, found, faults);
    }
  }
}

} // namespace

std::vector<std::filesystem::path> find_checkpoints(const std::filesystem::path& root,
                                                    std::vector<Fault>& faults,
                                                    const IoOptions& options) {
  aio::Context context(options);
  std::vector<aio::Path> found;
  search_folder(context, aio::tidy_path(root), found, faults);
  return found;
}

} // namespace dscheckpoint
