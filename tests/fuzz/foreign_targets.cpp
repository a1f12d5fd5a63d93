// The parsers of torch and NumPy files, and the conversion behind them.
#include "checkpoint/write/manifest_builder.hpp"
#include "checkpoint/write/sources.hpp"
#include "fuzz/foreign_seeds.hpp"
#include "fuzz/target.hpp"
#include "interop/check/file_check.hpp"
#include "interop/import/convert.hpp"
#include "interop/torch/torch_file.hpp"
#include "support/foreign_files.hpp"

#include <algorithm>

namespace dscheckpoint::fuzz {
namespace {

using interop::ForeignKind;
using interop::Region;

std::string unhexed(std::string_view digits) {
  std::string bytes;
  for (std::size_t i = 0; i < digits.size(); i += 2) {
    bytes += static_cast<char>(std::stoi(std::string(digits.substr(i, 2)), nullptr, 16));
  }
  return bytes;
}

void convert_and_read(std::string file, ForeignKind kind) {
  aio::Context context({});
  Contents contents;
  interop::StateBuilder out(contents);
  interop::convert_file(context, out, "input", Region::holding(std::move(file)), kind, "");
  out.finish();
  surely([&] { json::Document document(contents.state); });
  const checkpoint::ManifestBuilder catalog(contents);
  std::size_t budget = 8;
  for (const TensorData& tensor : contents.tensors) {
    const std::uint64_t size = tensor.data.size_bytes();
    ensure(size == byte_size(tensor.dtype, tensor.shape), "a tensor has the size of its shape");
    if (size > (1 << 16) || budget == 0) continue;
    --budget;
    std::vector<std::byte> whole(size);
    std::vector<std::byte> end(size - size / 3);
    tensor.data.read(size / 3, end);
    tensor.data.read(0, whole);
    ensure(std::ranges::equal(end, std::span(whole).subspan(size / 3)),
           "the bytes do not depend on where a read starts");
  }
  checkpoint::check_sources_unchanged(contents);
}

// What a check does with a pickle.
void fuzz_pickle(std::string_view input) {
  pickle::Graph graph;
  const pickle::Parsed parsed = pickle::parse(input, graph);
  ensure(parsed.size_bytes <= input.size() && input[parsed.size_bytes - 1] == '.',
         "a pickle ends with STOP");
  for (const torch::StorageUse& use : torch::survey(*parsed.root)) {
    ensure(is_utf8(use.name), "a tensor's name can be printed");
  }
}

// The input is a pickle, which is sealed into an archive with three storages.
void fuzz_torch_file(std::string_view input) {
  const std::string storage = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+/";
  convert_and_read(
      testing::torch_file(std::string(input), {{"0", storage}, {"1", storage}, {"2", storage}}),
      ForeignKind::torch);
}

void fuzz_legacy_torch(std::string_view input) {
  for (const interop::TensorSpan& span :
       interop::legacy_layout(Region::holding(std::string(input)), input)) {
    ensure(span.range.offset + span.range.size_bytes <= input.size(), "a tensor lies in the file");
  }
}

void fuzz_zip(std::string_view input) {
  const Region file = Region::holding(std::string(input));
  surely([&] { return interop::recognise_foreign(file, "model.pt"); });
  convert_and_read(std::string(input), ForeignKind::npz);
}

void fuzz_npy(std::string_view input) {
  numpy::check_arrays(Region::holding(std::string(input)));
  convert_and_read(std::string(input), ForeignKind::npy);
}

} // namespace

std::vector<FuzzTarget> foreign_targets() {
  const std::vector pickles{unhexed(tensors_pickle), unhexed(arrays_pickle)};
  std::string turned = numpy::encode_header("'>c8'", {2, 3}) + std::string(48, 'x');
  turned.replace(turned.find("False"), 5, "True ");
  const std::string records =
      numpy::encode_header(R"([(('t', '\u00e9'), '<U1', (2,)), ('b', [('c', '<M8[5s]')])])", {1}) +
      std::string(16, 'x');
  return {{"pickle", fuzz_pickle, pickles},
          {"torch_file", fuzz_torch_file, pickles},
          {"legacy_torch", fuzz_legacy_torch, {unhexed(legacy_torch_file)}},
          {"zip",
           fuzz_zip,
           {unhexed(deflated_npz), testing::zip_file({{"a.npy", turned}, {"b", "c"}})}},
          {"npy", fuzz_npy, {turned, records}}};
}

} // namespace dscheckpoint::fuzz
