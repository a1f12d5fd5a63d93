// A GGUF model as all of its files.
#include "base/failure.hpp"
#include "interop/check/file_check.hpp"
#include "interop/gguf/gguf.hpp"
#include "interop/import/array_view.hpp"
#include "interop/import/source_tree.hpp"
#include "interop/sources.hpp"

#include <charconv>

namespace dscheckpoint::interop {
namespace gguf {
namespace {

aio::FileStatus part_status(aio::Context& context, const aio::Path& part) {
  if (const auto status = find_source(context, part)) return *status;
  throw Error(Fault{.kind = ErrorKind::damaged,
                    .cause = "this part of the split GGUF file is missing",
                    .operation = "check",
                    .path = to_utf8(part),
                    .advice = "Download the missing part"});
}

void expect(const Metadata& metadata, const std::string& key, std::uint64_t value) {
  const auto found = metadata.find(key);
  if (found == metadata.end() || found->second == std::to_string(value)) return;
  malformed("its {} is {}, where its name and the other parts make it {}", key, found->second,
            value);
}

// Returns a complaint if the file is a part whose name does not lead to the others.
std::string check_place(const Metadata& metadata, std::size_t index, std::size_t count) {
  if (count > 1) {
    expect(metadata, "split.no", index);
    expect(metadata, "split.count", count);
    return {};
  }
  const auto found = metadata.find("split.count");
  if (found == metadata.end() || found->second == "0" || found->second == "1") return {};
  return text("it is one of {} parts, and its name does not lead to the others", found->second);
}

} // namespace

std::vector<aio::Path> parts_of(const aio::Path& file) {
  constexpr std::string_view shape = "-00000-of-00000.gguf";
  const std::string name = to_utf8(file.filename());
  if (name.size() < shape.size()) return {file};
  const std::string stem = name.substr(0, name.size() - shape.size());
  unsigned count = 0;
  std::from_chars(&name[stem.size() + 10], &name[stem.size() + 15], count);
  std::vector<aio::Path> parts;
  for (unsigned number = 1; number <= count; ++number) {
    parts.push_back(file.parent_path() /
                    from_utf8(text("{}-{:05}-of-{:05}.gguf", stem, number, count)));
  }
  return std::ranges::find(parts, file) != parts.end() ? parts : std::vector{file};
}

Contents open(OpenFiles& files, const aio::Path& file) {
  aio::Context& context = files.context();
  const std::vector<aio::Path> parts = parts_of(file);
  Contents contents;
  json::Writer types;
  types.begin_object();
  bool is_quantized = false;
  for (std::size_t index = 0; index < parts.size(); ++index) {
    const aio::Path& part = parts[index];
    const Region bytes =
        whole_file(std::make_shared<SourceFile>(files, part, part_status(context, part)));
    parsing(part, download_advice, [&] {
      const Header header = read_header(bytes, [&] { files.poll(); });
      if (!header.unknown_type.empty()) {
        throw Error(
            Fault{.cause = header.unknown_type,
                  .advice = "Upgrade dscheckpoint, or use the program that wrote the file"});
      }
      if (std::string lone = check_place(header.metadata, index, parts.size()); !lone.empty()) {
        throw Error(Fault{.kind = ErrorKind::incomplete,
                          .cause = std::move(lone),
                          .advice = "Give the parts names like model-00001-of-00003.gguf"});
      }
      contents.metadata.insert(header.metadata.begin(), header.metadata.end());
      for (const Tensor& tensor : header.tensors) {
        const Region own = bytes.part(tensor.offset, tensor.size_bytes);
        contents.tensors.push_back({tensor.name, tensor.dtype, tensor.shape,
                                    recoded(own, {tensor.dtype, header.big_endian}).data()});
        if (tensor.quantization.empty()) continue;
        types.key(tensor.name).string(tensor.quantization);
        is_quantized = true;
      }
    });
  }
  if (is_quantized) contents.metadata[std::string(types_key)] = types.end_object().take();
  return contents;
}

} // namespace gguf

ForeignReport check_split_gguf(aio::Context& context, const aio::Path& part, Reading reading) {
  const std::vector<aio::Path> parts = gguf::parts_of(part);
  ForeignReport report{.kind = ForeignKind::gguf, .checksummed = true};
  if (parts.size() > 1) report.members = parts;
  Metadata first;
  for (std::size_t index = 0; index < parts.size(); ++index) {
    const bool checksummed_so_far = std::exchange(report.checksummed, false);
    collecting_faults(report, parts[index], [&] {
      if (parts.size() > 1) gguf::part_status(context, parts[index]);
      const FileCheck own = check_file(context, parts[index], ForeignKind::gguf, reading);
      report.checksummed = checksummed_so_far && own.report.checksummed;
      report.tensor_count += own.report.tensor_count;
      report.size_bytes += own.report.size_bytes;
      report.bytes_checked += own.report.bytes_checked;
      if (!own.report.checksummed && report.unchecked.empty())
        report.unchecked = own.report.unchecked;
      if (!own.report.faults.empty()) throw Error(own.report.faults);
      // A cache keeps each part under its hash, and the part is sound there.
      const std::string lone = gguf::check_place(own.metadata, index, parts.size());
      if (!lone.empty()) context.warn(text("{}: {}", to_utf8(part), lone));
      if (index == 0) first = own.metadata;
    });
  }
  if (parts.size() == 1 || !report.faults.empty()) return report;
  collecting_faults(report, parts.front(),
                    [&] { gguf::expect(first, "split.tensors.count", report.tensor_count); });
  return report;
}

} // namespace dscheckpoint::interop
