#include "app/html_report.hpp"

#include "aio/file.hpp"
#include "aio/location.hpp"
#include "app/html_text.hpp"
#include "app/verdict_text.hpp"
#include "base/failure.hpp"
#include "interop/export/atomic_output.hpp"
#include "store/manifest.hpp"
#include "store/registry.hpp"

#include <algorithm>

namespace dscheckpoint::cli {
namespace {

constexpr std::size_t most_shown = 20; // of a checkpoint's faults, and of its damaged files

constexpr std::string_view page_start = "<!doctype html>\n<!-- dscheckpoint verify -->\n";

constexpr std::string_view page_head = R"html(<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; script-src 'nonce-sort'">
<style>
:root { color-scheme: light dark; --line: #8884; --faint: #8882 }
.good { --tone: #1a8f4a } .doubtful { --tone: #b97800 } .bad { --tone: #d93636 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem;
       overflow-wrap: anywhere }
h1 { font-size: 1.5rem } h2 { font-size: 1.2rem; margin-top: 2rem } h3 { font-size: 1rem }
b, a { color: var(--tone) }
#summary { display: flex; flex-wrap: wrap; gap: .6rem; padding: 0; list-style: none }
#summary li { border-left: 4px solid var(--tone); background: var(--faint); padding: .4rem 1rem }
#summary b { font-size: 1.4rem }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .3rem .6rem; border-bottom: 1px solid var(--line) }
th, td:not(:first-child) { white-space: nowrap } tr > :nth-child(n+4) { text-align: right }
th button { all: unset; cursor: pointer } th button:focus-visible { outline: 2px solid }
[aria-sort=ascending]::after { content: " \25B4" } [aria-sort=descending]::after { content: " \25BE" }
.finding { border-top: 1px solid var(--line) } .finding ul, figcaption, .key { font-size: .87rem }
figure { margin: .6rem 0 } .map { width: 100%; height: 18px; background: var(--line) }
rect { fill: var(--tone) } .axis { stroke: var(--line) } .key b { margin-left: 1rem }
text { fill: currentColor; font-size: 12px; text-anchor: middle } text.end { text-anchor: end }
pre { background: var(--faint); padding: .6rem; white-space: pre-wrap; user-select: all }
</style>
)html";

constexpr std::string_view page_script = R"html(<script nonce="sort">
const heads = [...document.querySelectorAll("th")], body = document.querySelector("tbody");
const order = new Intl.Collator("en", {numeric: true});
heads.forEach((head, column) => head.addEventListener("click", () => {
  const sign = head.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  heads.forEach(each => each.removeAttribute("aria-sort"));
  head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const key = row => row.cells[column].dataset.key ?? row.cells[column].textContent;
  const rows = [...body.rows].sort((a, b) => sign * order.compare(key(a), key(b)));
  rows.forEach(row => body.append(row));
}));
</script></html>
)html";

std::string_view class_of(Tone tone) {
  return tone == Tone::good ? "good" : tone == Tone::bad ? "bad" : "doubtful";
}

// For bash and zsh. $'...' spells what would not show.
std::string shell_word(const std::filesystem::path& path) {
  const std::string plain = (to_utf8(path).starts_with('-') ? "./" : "") + to_utf8(path);
  const auto is_safe = [](unsigned char each) {
    return std::isalnum(each) != 0 ||
           std::string_view("/._-+:").find(static_cast<char>(each)) != std::string_view::npos;
  };
  if (std::ranges::all_of(plain, is_safe)) return plain;
  const bool shows = printable(plain) == plain;
  std::string out = shows ? "'" : "$'";
  for (const char letter : plain) {
    if (shows) out += letter == '\'' ? R"('\'')" : std::string(1, letter);
    if (!shows)
      out += is_safe(letter) ? std::string(1, letter)
                             : text("\\x{:02x}", static_cast<unsigned char>(letter));
  }
  return out + "'";
}

std::string remedy_for(const Verdict& verdict) {
  const auto command = [](std::string_view lead, const std::string& words) {
    return text("<p>{}</p><pre>dscheckpoint {}</pre>", lead, html_text(words));
  };
  const std::string own = shell_word(verdict.sealed.empty() ? verdict.path : verdict.sealed);
  const std::string_view status = verdict.status();
  if (has_only_inner_faults(verdict)) return {}; // the findings inside it have the remedies
  if (verdict.report.repairable) return command("This mends it:", "repair " + own);
  if (status == "structure_only" || status == "unchecked")
    return command("This gives it checksums:", "seal " + own);
  if (status == "flagged" && !verdict.sealed.empty())
    return command("If the new files belong there:", "seal --force " + own);
  if (status != "damaged" || (verdict.format != native_format && verdict.sealed.empty())) return {};
  const std::string from_copy =
      command("With another copy, this mends it:", text("repair {} --from COPY", own));
  if (!verdict.sealed.empty()) return from_copy;
  return from_copy + command("Without one, this rescues what is intact:",
                             text("load --salvage {} rescued", own));
}

// A cut file's fault has the whole size, and any other the size of what is wrong.
std::pair<std::uint64_t, std::uint64_t> damaged_range(const Fault& fault,
                                                      std::uint64_t file_bytes) {
  if (!fault.offset) return {0, std::max<std::uint64_t>(file_bytes, 1)};
  if (fault.bytes_done == fault.offset && fault.bytes_expected)
    return {*fault.offset, std::max(*fault.bytes_expected, file_bytes)};
  return {*fault.offset, *fault.offset + fault.bytes_expected.value_or(1)};
}

std::string damage_map(const std::string& path, std::uint64_t file_bytes,
                       const std::vector<const Fault*>& faults) {
  constexpr std::size_t cell_count = 250;
  std::uint64_t size = file_bytes;
  for (const Fault* fault : faults) size = std::max(size, damaged_range(*fault, file_bytes).second);
  const auto cell_of = [&](std::uint64_t offset) {
    return std::min(cell_count - 1,
                    static_cast<std::size_t>(static_cast<double>(offset) /
                                             static_cast<double>(std::max<std::uint64_t>(size, 1)) *
                                             cell_count));
  };
  std::string cells(cell_count, ' ');
  for (const Fault* fault : faults) {
    const auto [begin, end] = damaged_range(*fault, file_bytes);
    for (std::size_t cell = cell_of(begin); cell <= cell_of(std::max(end, begin + 1) - 1); ++cell)
      cells[cell] = 'x';
  }
  std::string out =
      text(R"(<figure><figcaption>{}, {}</figcaption><svg class="map" viewBox="0 0 {} 1" )"
           R"(preserveAspectRatio="none" role="img" aria-label="Where it is damaged">)",
           html_text(path), human_size(file_bytes), cell_count);
  for (std::size_t begin = cells.find('x'), end = 0; begin != cells.npos;
       begin = cells.find('x', end)) {
    end = std::min(cells.find(' ', begin), cell_count);
    out += text(R"(<rect class="bad" x="{}" width="{}" height="1"/>)", begin, end - begin);
  }
  return out + "</svg></figure>";
}

} // namespace

HtmlReport::HtmlReport(const std::filesystem::path& path, const std::vector<std::string>& roots)
    : path_(aio::locate(path)), title_("Audit of") {
  for (std::size_t i = 0; i < std::min<std::size_t>(roots.size(), 4); ++i)
    title_ += (i == 0 ? " " : ", ") + (i < 3 ? html_text(roots[i]) : "...");
  aio::path_status(context_, path_.parent_path());
  const auto status = aio::status_if_present(context_, path_);
  if (!status ||
      (status->type == aio::FileType::regular &&
       page_start.starts_with(
           aio::File(context_, path_, aio::Access::read)
               .read_text(0, std::min<std::size_t>(status->size_bytes, page_start.size()))))) {
    return;
  }
  throw Error(Fault{.kind = ErrorKind::exists,
                    .cause = "it exists, and is no earlier report",
                    .path = to_utf8(path_),
                    .advice = "Choose another path for the report"});
}

std::string HtmlReport::damage_maps(const Verdict& verdict) {
  std::map<std::string, std::vector<const Fault*>> by_file;
  for (const Fault& fault : verdict.report.faults) {
    const bool has_place =
        fault.kind == ErrorKind::damaged || (fault.kind == ErrorKind::io && fault.offset);
    if (has_place && (by_file.size() < most_shown || by_file.contains(fault.path)))
      by_file[fault.path].push_back(&fault);
  }
  std::string out;
  for (const auto& [path, faults] : by_file) {
    std::optional<store::ObjectStatus> status;
    try {
      status = store::object_status(context_, store::Place(from_utf8(path)));
    } catch (const Error&) { // NOLINT(*-empty-catch): its faults then give the scale
    }
    if (!status || status->regular)
      out += damage_map(path, status ? status->size_bytes : 0, faults);
  }
  return out;
}

void HtmlReport::add(const Verdict& verdict) {
  const Outcome outcome = outcome_of(verdict);
  const std::vector<Fault>& faults = verdict.report.faults;
  const std::string path = html_text(to_utf8(verdict.path));
  const std::string word =
      text(R"(<b title="{}">{}</b>)",
           html_text(outcome.details.empty() ? "" : outcome.details.substr(2)), outcome.word);
  // The page names the checkpoint's tensors and files.
  for (const store::Place place(verdict.path);
       const store::Place& source : {place, store::manifest_path(place)}) {
    store::add_source_if_readable(context_, source);
  }
  ++counts_[verdict.status()];
  size_bytes_ += verdict.size_bytes;
  charts_.add(verdict);
  rows_ += text(R"(<tr class="{}"><td>{}<td>{}<td>{}<td>{}<td data-key="{}">{}<td>{})"
                "\n",
                class_of(outcome.tone), path,
                faults.empty() ? word : text(R"(<a href="#finding-{}">{}</a>)", count_, word),
                html_text(verdict.format), verdict.report.tensor_count, verdict.size_bytes,
                verdict.size_bytes == 0 ? "" : human_size(verdict.size_bytes), faults.size());
  if (!faults.empty()) {
    findings_ += text(R"(<section class="finding bad" id="finding-{}"><h3>{}: {}{}</h3>{}<ul>)",
                      count_, path, word, html_text(outcome.details), damage_maps(verdict));
    for (const Fault& fault : std::span(faults).first(std::min(faults.size(), most_shown)))
      findings_ += "<li>" + html_text(fault.describe());
    if (faults.size() > most_shown)
      findings_ += text("<li>and {} more", faults.size() - most_shown);
    findings_ += text("</ul>{}</section>\n", remedy_for(verdict));
  }
  ++count_;
}

std::string HtmlReport::summary() const {
  std::string out = text(R"(<p>{}, {}, by dscheckpoint {}</p><ul id="summary">)",
                         counted(count_, "checkpoint"), human_size(size_bytes_), version());
  for (const auto& [key, words] : statuses) {
    if (!counts_.contains(key)) continue;
    const Tone tone = key == "ok"                                     ? Tone::good
                      : key == "structure_only" || key == "unchecked" ? Tone::doubtful
                                                                      : Tone::bad;
    out += text(R"(<li class="{}"><b>{}</b> {})", class_of(tone), counts_.at(key), words);
  }
  return out + "</ul>\n";
}

void HtmlReport::write() {
  std::string page =
      text("{0}{1}<title>{2}</title><h1>{2}</h1>\n{3}{4}<h2>Checkpoints</h2><table><thead><tr>",
           page_start, page_head, title_, summary(), charts_.html());
  for (const char* name : {"Path", "Status", "Format", "Tensors", "Size", "Faults"})
    page += text("<th><button>{}</button>", name);
  page += text("<tbody>\n{}</table>\n{}{}{}", rows_, findings_.empty() ? "" : "<h2>Findings</h2>\n",
               findings_, page_script);

  const std::string name = to_utf8(path_.filename());
  interop::AtomicOutput output(context_, {.folder = path_.parent_path(), .files = {name}}, true);
  aio::File file(context_, output.path_for(name), output.limit_for(name));
  file.write(0, bytes_of(page));
  file.sync();
  file.close();
  output.publish();
}

} // namespace dscheckpoint::cli
