// Checked and durable operations on names, for the files that frameworks keep around a checkpoint.
#include "python/native/binding.hpp"

#include "aio/file.hpp"
#include "aio/location.hpp"
#include "aio/paths.hpp"
#include "base/secrets.hpp"
#include "store/registry.hpp"
#include "store/rival_weights.hpp"

namespace dscheckpoint::python {
namespace {

// The file must be new. Its name is durable only once its folder has been synced.
void write_new_file(const aio::Path& path, const std::string& content,
                    const std::optional<aio::Path>& replaced) {
  aio::Context context({});
  if (replaced) context.privacy().add_replaced(aio::tidy_path(*replaced));
  aio::File file(context, aio::tidy_path(path), aio::Access::create);
  file.write(0, std::as_bytes(std::span(content)));
  file.sync();
  file.close();
}

void sync_path(const aio::Path& path) {
  aio::Context context({});
  if (aio::path_status(context, aio::tidy_path(path)).type == aio::FileType::directory) {
    return aio::sync_directory(context, path);
  }
  aio::File file(context, path, aio::Access::update);
  file.sync();
  file.close();
}

// Within one folder.
void rename_durably(const aio::Path& from, const aio::Path& to) {
  aio::Context context({});
  aio::rename_checked(context, aio::tidy_path(from), aio::tidy_path(to), true);
  aio::sync_directory(context, aio::parent_directory(to));
}

// Returns false, having changed nothing, if the file system cannot.
bool exchange_durably(const aio::Path& one, const aio::Path& other) {
  aio::Context context({});
  const aio::Status status = context.retrying([&] { return context.os().exchange(one, other); });
  if (status.refused()) return false;
  aio::check(status, other);
  aio::sync_directory(context, aio::parent_directory(other));
  return true;
}

// Returns the warnings.
std::vector<std::string> remove_checkpoint(const aio::Path& path) {
  aio::Context context({});
  store::commits(context, store::locate(context, path))->delete_checkpoint();
  return context.statistics().warnings;
}

void check_no_rival_weights(const aio::Path& folder, const std::vector<std::string>& written,
                            const std::vector<std::string>& leaving) {
  aio::Context context({});
  store::check_no_rival_weights(
      context, folder, {written.begin(), written.end()}, "save",
      [&](const std::string& path) { return std::ranges::count(leaving, path) > 0; });
}

} // namespace

nb::object place_to_python(const std::filesystem::path& place) {
  return store::Place(place).is_local() ? nb::cast(place) : nb::cast(to_utf8(place));
}

void bind_paths(nb::module_& module) {
  module.def("locate",
             [](const aio::Path& typed) { return place_to_python(store::locate(typed)); });
  module.def("locate_file", [](const aio::Path& typed) { return aio::locate(typed); });
  module.def("hide_secrets", [](const nb::str& message) {
    const auto bytes = nb::cast<nb::bytes>(message.attr("encode")("utf-8", "surrogatepass"));
    const std::string hidden = hide_secrets({bytes.c_str(), bytes.size()});
    return nb::object(
        nb::bytes(hidden.data(), hidden.size()).attr("decode")("utf-8", "surrogatepass"));
  });
  module.def("set_last_credential_process", [](const nb::bytes& command) {
    store::last_credential_process().assign(command.c_str(), command.size());
  });
  module.def("write_new_file", write_new_file, nb::arg("path"), nb::arg("content"),
             nb::arg("replaces") = nb::none(), Released());
  module.def("check_no_rival_weights", check_no_rival_weights, Released());
  module.def("sync_path", sync_path, Released());
  module.def("rename_durably", rename_durably, Released());
  module.def("exchange_durably", exchange_durably, Released());
  module.def("remove_checkpoint", [](const aio::Path& path) {
    nb::list warnings;
    for (const std::string& warning : without_gil([&] { return remove_checkpoint(path); })) {
      warnings.append(to_python(warning));
    }
    return warnings;
  });
}

} // namespace dscheckpoint::python
