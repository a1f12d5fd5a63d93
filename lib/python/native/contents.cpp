// What the package gives to save, as the library's Contents.
#include "python/native/binding.hpp"

#include "aio/location.hpp"
#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "interop/import/source_tree.hpp"

#include <cstring>

namespace dscheckpoint::python {
namespace {

class OwnedBytes final : public Source {
public:
  explicit OwnedBytes(std::string bytes) : bytes_(std::move(bytes)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    std::memcpy(out.data(), &bytes_[offset], out.size());
  }

private:
  std::string bytes_;
};

// The files that one save copies, of which only a few are open at a time.
struct Originals {
  aio::Context context{IoOptions()};
  interop::OpenFiles files{context};
  std::deque<interop::SourceFile> sources;
};

// Each is (name, dtype, shape, memory, None or (start, shape), None or (index, holders)).
TensorData tensor_from(nb::handle entry) {
  TensorData tensor{nb::cast<std::string>(entry[0]),
                    parse_dtype(nb::cast<std::string_view>(entry[1])).value(),
                    nb::cast<Shape>(entry[2])};
  if (const nb::object box = entry[4]; !box.is_none()) {
    tensor.box = Box{nb::cast<Shape>(box[0]), nb::cast<Shape>(box[1])};
  }
  if (const nb::object replica = entry[5]; !replica.is_none()) {
    tensor.replica =
        Replica{nb::cast<std::uint32_t>(replica[0]), nb::cast<std::uint32_t>(replica[1])};
  }
  tensor.data =
      data_from(entry[3], byte_size(tensor.dtype, tensor.box ? tensor.box->shape : tensor.shape));
  return tensor;
}

std::string name_in(const FileData& file, std::string_view key) {
  return text("{}:{}", file.path, key);
}

void copy_original(const std::shared_ptr<Originals>& originals, const aio::Path& typed,
                   FileData& file, Contents& contents) {
  const aio::Path path = aio::locate(originals->context, typed);
  const aio::FileStatus status = aio::path_status(originals->context, path);
  if (status.type != aio::FileType::regular) refuse("{} is not a regular file", to_utf8(path));
  contents.origins.push_back(path);
  const std::shared_ptr<interop::SourceFile> source(
      originals, &originals->sources.emplace_back(originals->files, path, status));
  file.data = {source, 0, status.size_bytes};
  if (!file.path.ends_with(safetensors::extension)) return;
  interop::TensorFile parsed =
      parsing(path, interop::download_advice, [&] { return read_tensor_file(whole_file(source)); });
  file.data = {source, 0, parsed.data_offset};
  file.metadata = std::move(parsed.header.metadata);
  for (safetensors::Entry& entry : parsed.header.tensors) {
    contents.tensors.push_back({file.tensors.emplace_back(name_in(file, entry.name)), entry.dtype,
                                std::move(entry.shape),
                                Data(source, parsed.data_offset + entry.offset, entry.size_bytes)});
  }
}

// `tensors` are named by their keys in the file.
void make_safetensors(std::span<const TensorData> tensors, FileData& file) {
  safetensors::Header header{.metadata = file.metadata};
  for (const TensorData& tensor : tensors) {
    header.tensors.push_back({tensor.name.substr(name_in(file, "").size()), tensor.dtype,
                              tensor.shape, 0, tensor.data.size_bytes()});
  }
  std::string bytes = safetensors::encode_header(header);
  const std::uint64_t size_bytes = bytes.size();
  file.data = {std::make_shared<OwnedBytes>(std::move(bytes)), 0, size_bytes};
  for (const safetensors::Entry& entry : header.tensors)
    file.tensors.push_back(name_in(file, entry.name));
}

// An alias is (name, target). A file is (path, whether it is sealed, and one of these three):
//   "memory", address, size
//   "original", the path of a file to copy
//   "tensors", the index of the first in `tensors`, their count, the file's metadata
void make_contents(Contents* self, const nb::list& tensors, const nb::list& aliases,
                   std::string state, Metadata metadata, const nb::list& files) {
  Contents contents{.metadata = std::move(metadata), .state = std::move(state)};
  contents.tensors.reserve(tensors.size());
  for (const nb::handle entry : tensors) contents.tensors.push_back(tensor_from(entry));
  for (const nb::handle entry : aliases) {
    contents.aliases.push_back({nb::cast<std::string>(entry[0]), nb::cast<std::string>(entry[1])});
  }
  std::shared_ptr<Originals> originals;
  for (const nb::handle entry : files) {
    FileData file{.path = nb::cast<std::string>(entry[0]), .sealed = nb::cast<bool>(entry[1])};
    const auto kind = nb::cast<std::string>(entry[2]);
    if (kind == "memory") {
      file.data = data_from(entry[3], nb::cast<std::uint64_t>(entry[4]));
    } else if (kind == "original") {
      if (!originals) originals = std::make_shared<Originals>();
      copy_original(originals, nb::cast<aio::Path>(entry[3]), file, contents);
    } else {
      file.metadata = nb::cast<Metadata>(entry[5]);
      make_safetensors(
          std::span(contents.tensors)
              .subspan(nb::cast<std::size_t>(entry[3]), nb::cast<std::size_t>(entry[4])),
          file);
    }
    contents.files.push_back(std::move(file));
  }
  new (self) Contents(std::move(contents));
}

} // namespace

void bind_contents(nb::module_& module) {
  nb::class_<Contents>(module, "Contents").def("__init__", make_contents);
}

} // namespace dscheckpoint::python
