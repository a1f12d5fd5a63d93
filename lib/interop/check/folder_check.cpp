// The checkpoints that are folders.
#include "base/failure.hpp"
#include "interop/check/file_check.hpp"
#include "interop/check/training_folders.hpp"
#include "interop/dcp/dcp.hpp"
#include "interop/import/source_tree.hpp"
#include "interop/orbax/check.hpp"
#include "interop/sources.hpp"

#include <algorithm>

namespace dscheckpoint::interop {

std::optional<ForeignKind> recognise_folder(aio::Context& context, const aio::Path& folder,
                                            const std::vector<std::string>& names) {
  const auto is_of_dcp = [&](const std::string& name) {
    if (name.ends_with(dcp::data_extension)) return !is_companion_name(name);
    if (!dcp::is_metadata_name(name)) return false;
    const auto status = find_source(context, folder / name);
    return status && status->type == aio::FileType::regular &&
           open_region(context, folder / name).read_text(0, 256).find("torch.distributed") !=
               std::string::npos;
  };
  if (std::ranges::any_of(names, is_of_dcp)) return ForeignKind::dcp;
  if (orbax::is_checkpoint(folder, names)) return ForeignKind::orbax;
  if (is_trainer_folder(folder, names)) return ForeignKind::trainer;
  if (is_deepspeed_folder(names)) return ForeignKind::deepspeed;
  return std::nullopt;
}

bool covers_entry(ForeignKind folder_kind, std::string_view name) {
  return folder_kind == ForeignKind::dcp &&
         (name.ends_with(dcp::data_extension) || dcp::is_metadata_name(name));
}

ForeignReport check_folder(aio::Context& context, const aio::Path& folder, ForeignKind kind,
                           Reading reading) {
  ForeignReport report{.kind = kind};
  collecting_faults(report, folder, [&] {
    if (kind == ForeignKind::dcp) return dcp::check(context, folder, report);
    if (kind == ForeignKind::orbax) return orbax::check(context, folder, reading, report);
    kind == ForeignKind::trainer ? check_trainer_folder(context, folder)
                                 : check_deepspeed_folder(context, folder);
  });
  return report;
}

json::Document read_python_json(const Region& file) {
  check_limit("the size of a JSON file", file.size_bytes, limits::max_manifest_bytes);
  std::string source = file.read_text(0, file.size_bytes);
  bool in_string = false;
  for (std::size_t at = 0; at < source.size(); ++at) {
    if (in_string && source[at] == '\\') {
      ++at;
    } else if (source[at] == '"') {
      in_string = !in_string;
    } else if (const auto rest = std::string_view(source).substr(at); !in_string) {
      if (rest.starts_with("NaN")) source.replace(at, 3, "0  ");
      if (rest.starts_with("Infinity")) source.replace(at, 8, "0       ");
    }
  }
  return json::Document(source);
}

} // namespace dscheckpoint::interop
