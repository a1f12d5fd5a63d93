#include "interop/export/export.hpp"

#include "aio/location.hpp"
#include "base/failure.hpp"
#include "interop/export/atomic_output.hpp"
#include "interop/export/destination_check.hpp"
#include "interop/export/omissions.hpp"
#include "interop/export/output_writer.hpp"
#include "interop/import/usable_weights.hpp"
#include "interop/numpy/npy.hpp"
#include "interop/open/open.hpp"
#include "interop/safetensors/safetensors.hpp"

#include <algorithm>
#include <cerrno>

namespace dscheckpoint {
namespace interop {
namespace {

constexpr std::size_t most_open_outputs = 8;

store::Stored open_for_export(aio::Context& context, const aio::Path& typed) {
  const store::Place path = store::locate(context, typed);
  try {
    return store::open_stored(context, path);
  } catch (const Error& error) {
    const bool is_absent = error.kind() == ErrorKind::usage || error.fault().os_code == ENOENT ||
                           error.fault().os_code == ENOTDIR;
    bool is_foreign = false;
    try {
      is_foreign = is_absent && find_foreign(context, path);
    } catch (const Error& second) {
      if (second.kind() == ErrorKind::interrupted) throw;
    }
    if (!is_foreign) throw;
    throw Error(Fault{.kind = ErrorKind::usage,
                      .cause = "it is another program's file, and no checkpoint",
                      .operation = "open",
                      .path = to_utf8(path),
                      .advice = "Use `dscheckpoint convert`"});
  }
}

} // namespace

bool names_one_file(const aio::Path& destination) {
  const std::string name = to_utf8(destination.filename());
  return name.ends_with(safetensors::extension) || name.ends_with(numpy::archive_extension);
}

ExportResult export_opened(const checkpoint::SetOpener& open, const aio::Path& destination,
                           const ExportOptions& options, std::string_view loose_name,
                           bool is_salvage) {
  // Files are written a few at a time, and progress is reported for all of them together.
  ExportResult result;
  std::uint64_t finished_bytes = 0;
  IoOptions io = options.io;
  io.on_progress = [&](const Progress& batch) {
    if (!options.io.on_progress) return;
    options.io.on_progress({batch.phase, finished_bytes + batch.bytes_done, result.size_bytes});
  };
  aio::Context context(io);
  const aio::Path target = aio::locate(context, destination);
  const std::string name = to_utf8(destination.filename());
  const bool merged = names_one_file(destination);
  check_not_named_as_file(context, target);
  const std::unique_ptr<TensorSet> source = open(context);
  store::add_source(context, source->path(), source->manifest());
  ExportPlan plan = merged ? plan_merged(source->manifest(), name, options)
                           : plan_folder(source->manifest(), options, loose_name);
  if (!is_salvage) refuse_unusable_export(source->manifest(), plan);
  leave_out_placeholders(*source, plan);
  warn_of_plain_values(source->manifest(), options.only, plan);
  for (const std::string& warning : plan.warnings) context.warn(warning);

  AtomicOutput::Layout layout{.folder = merged ? aio::parent_directory(target) : target,
                              .directories = plan.directories,
                              .owns_folder = !merged};
  for (const OutputFile& file : plan.files) {
    layout.files.push_back(file.path);
    result.size_bytes += file.size_bytes;
    result.tensor_count += file.saved != nullptr ? file.saved->tensors.size() : file.tensors.size();
  }
  result.file_count = plan.files.size();
  if (source->path().is_local()) {
    layout.source = aio::path_status(context, source->path());
  }
  const auto folder = aio::status_if_present(context, target);
  if (folder && aio::same_file(*folder, layout.source)) {
    refuse("{} is both the checkpoint and the destination", to_utf8(target));
  }
  check_harmless(context, layout, options.only.empty());

  return context.with_statistics([&] {
    AtomicOutput staged(context, std::move(layout), options.overwrite);
    const aio::VolumeStatus volume = aio::volume_status(context, staged.path_for("."));
    bool at_any_offset = true;
    for (std::span rest(plan.files); at_any_offset && !rest.empty();) {
      const std::span batch = rest.first(std::min(rest.size(), most_open_outputs));
      at_any_offset = write_outputs(context, *source, staged, batch, volume);
      for (const OutputFile& file : batch) finished_bytes += file.size_bytes;
      rest = rest.subspan(batch.size());
    }
    if (!at_any_offset) {
      staged.start_over();
      finished_bytes = 0;
      for (const OutputFile& file : plan.files) {
        write_output_in_order(context, *source, staged, file);
        finished_bytes += file.size_bytes;
      }
    }
    source->confirm();
    context.report({"load", 0, 0});
    staged.publish();
    return result;
  });
}

ExportResult export_stored(const store::Stored& stored, const aio::Path& destination,
                           const ExportOptions& options, std::string_view loose_name) {
  return export_opened(
      [&](aio::Context& context) { return checkpoint::stored_tensors(context, stored); },
      destination, options, loose_name, true);
}

} // namespace interop

ExportResult export_files(const std::filesystem::path& checkpoint,
                          const std::filesystem::path& destination, const ExportOptions& options) {
  const auto open = [&](aio::Context& context) {
    return checkpoint::stored_tensors(context, interop::open_for_export(context, checkpoint));
  };
  return interop::export_opened(open, destination, options, interop::default_loose_name);
}

} // namespace dscheckpoint
