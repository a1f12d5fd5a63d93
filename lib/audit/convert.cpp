// convert(): from any format that can be read to any that can be written.
#include "base/failure.hpp"
#include "checkpoint/save/save.hpp"
#include "dscheckpoint/audit.hpp"
#include "interop/export/destination_check.hpp"
#include "interop/export/export.hpp"

namespace dscheckpoint {
namespace auditing {
namespace {

interop::Unknown unknown_classes(const ConvertOptions& options) {
  return options.skip_unknown ? interop::Unknown::opaque : interop::Unknown::refused;
}

ExportResult convert_to_file(const aio::Path& source, const aio::Path& destination,
                             const ConvertOptions& options) {
  const auto open = [&](aio::Context& context) {
    return interop::open(context, store::locate(context, source), {unknown_classes(options)});
  };
  return interop::export_opened(open, destination, options.output, interop::default_loose_name);
}

ExportResult convert_to_checkpoint(const aio::Path& source, const aio::Path& destination,
                                   const ConvertOptions& options) {
  const ExportOptions& output = options.output;
  if (!output.only.empty() || !output.strip_prefix.empty() || output.max_file_size_bytes > 0) {
    refuse("a checkpoint takes the whole state; to choose, rename or split tensors, convert to "
           ".safetensors");
  }
  SaveOptions settings{.io = output.io, .overwrite = output.overwrite};
  // Each worker of a save waits for the block that it reads, and a bucket is slow to answer.
  constexpr unsigned workers_for_bucket = 24;
  if (settings.io.threads == 0 && !store::locate(source).is_local()) {
    settings.io.threads = workers_for_bucket;
  }
  checkpoint::Save save(destination, settings);
  interop::check_not_named_as_file(save.context(), save.directory());
  const store::Place path = store::locate(save.context(), source);
  const std::optional<interop::ForeignPath> place = interop::find_foreign(save.context(), path);
  if (!place) {
    store::open_stored(save.context(), path);
    refuse("{} is a checkpoint already; copy it", to_utf8(source));
  }
  interop::OpenFiles files(save.context());
  const Contents contents = open_contents(files, *place, unknown_classes(options));
  interop::check_sources_outlast_save(save.context(), save.directory());
  const SaveResult saved = save.run(contents);
  return {saved.tensor_count, saved.file_count, saved.content_bytes, saved.statistics};
}

} // namespace
} // namespace auditing

ExportResult convert(const std::filesystem::path& source, const std::filesystem::path& destination,
                     const ConvertOptions& options) {
  return interop::names_one_file(destination)
             ? auditing::convert_to_file(source, destination, options)
             : auditing::convert_to_checkpoint(source, destination, options);
}

} // namespace dscheckpoint
