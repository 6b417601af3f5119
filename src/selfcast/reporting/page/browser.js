// The rollout browser, over the sample that browser.py chose.
if (document.getElementById("entries")) {
  const [list, view, search, runs, matches] = ["problems", "problem", "search", "run", "matches"].map((id) =>
    document.getElementById(id),
  );
  const entries = JSON.parse(document.getElementById("entries").textContent);
  const names = [...new Set(entries.map((entry) => entry.run))];
  let shown = [];
  let selected;

  const unpack = (packed) => {
    const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
    return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  };
  const tag = (text, tone = "") => element("span", `tag ${tone}`, text);
  const orDash = (value, format) => (value === null ? "–" : format(value));
  const tokens = (length) => plain(Math.round(length));
  const passage = (...parts) => Object.assign(element("pre", "", ...parts), { tabIndex: 0 });
  const place = (entry) => `${names.length > 1 ? `${entry.run} · ` : ""}step ${entry.step}`;
  const answerText = (text) => {
    const isProgram = /[\r\n]/.test(text);
    return isProgram ? Object.assign(passage(text), { className: "program" }) : element("code", "", text);
  };
  const labelled = (label, text) => element("div", "labelled", label, answerText(text));

  const comparison = (record) => {
    const columns = record.has_accuracy
      ? [["Pass rate", "pass_rate", percent], ["Tokens, if right", "length", tokens]]
      : [["Mean reward", "reward", plain], ["Its spread", "spread", plain]];
    const rows = Object.entries({ "What happened": record.actual, "Instant forecast": record.instant, "Written forecasts": record.written })
      .filter(([, own]) => columns.some(([, key]) => own[key] !== null))
      .map(([name, own]) => [name, ...columns.map(([, key, format]) => orDash(own[key], format))]);
    return rows.length > 0 && table(["", ...columns.map(([title]) => title)], rows);
  };

  const advice = ({ advice, audited }) => {
    if (!advice) return null;
    const parts = [advice.skip ? "skip the problem" : "solve the problem"];
    if (advice.cutoff) parts.push(`stop at ${plain(advice.cutoff)} tokens`);
    if (advice.hints.length) parts.push(`hint at ${advice.hints.join(", ")}`);
    return element("p", "note", `Advice, ${audited ? "audited and not followed" : "followed"}: ${parts.join("; ")}.`);
  };

  const forecast = ({ text, forecast, reward }, scale) => {
    const rate = orDash(forecast.pass_rate, (rate) => `${rate} of ${scale}`);
    const score = reward ? `reward ${reward.total.toFixed(2)}` : "not scored";
    const summary = element(
      "summary",
      "",
      `${rate} right · ${orDash(forecast.length, tokens)} tokens · ${score} `,
      (forecast.notions ?? []).map((notion) => tag(notion, "notion")),
    );
    return fillOnOpening(element("details", "forecast", summary), () => passage(text));
  };

  const marked = (parts) => passage(parts.map((part, at) => (at % 2 ? element("mark", "", part) : part)));
  const counted = (count, noun) => `${plain(count)} ${noun}${count === 1 ? "" : "s"}`;

  const conversation = (turns, observation) => {
    let number = 0;
    const items = turns.map(({ role, text, name, error }) => {
      const body = text.join("") ? marked(text) : element("p", "note", "No text.");
      if (role !== "tool") return element("li", "model", element("p", "speaker", `Model, turn ${++number}`), body);
      const speaker = element("p", "speaker", "Tool ", name && element("code", "", name), " ", error && tag("error", "bad"));
      return element("li", error ? "tool failed" : "tool", speaker, body);
    });
    const opening = observation && element("li", "tool", element("p", "speaker", "Environment"), passage(observation));
    return element("ol", "turns", opening, items);
  };

  const size = (tokens, turns, hasTools) => {
    const calls = turns.filter(({ role }) => role === "tool").length;
    const exchanges = hasTools ? [counted(turns.length - calls, "turn"), counted(calls, "tool call")] : [];
    return [counted(tokens, "token"), ...exchanges].join(" · ");
  };

  const rollout = ({ turns, observation, has_tools, reward, rewards, reason, correct, answer, stop, tokens }) => {
    const verdict = reward === null ? tag("ungraded") : correct !== null && (correct ? tag("right", "good") : tag("wrong", "bad"));
    const stopped = { length: "cut at limit", cutoff: "cut by forecast", loop: "cut in a loop" }[stop];
    const facts = element(
      "div",
      "facts",
      verdict,
      stopped && tag(stopped),
      element("span", "note", `${size(tokens, turns, has_tools)}${reward === null ? "" : ` · reward ${plain(reward)}`}`),
      answer !== null ? labelled("answer ", answer) : correct !== null && element("span", "", "no answer extracted"),
    );
    const addsToTotal = rewards.length > 1 || rewards.some(([, value]) => value !== reward);
    return element(
      "div",
      "rollout",
      facts,
      addsToTotal && element("p", "facts rewards", rewards.map(([name, value]) => tag(`${name} ${orDash(value, plain)}`))),
      reason && element("p", "reason", reason),
      has_tools ? conversation(turns, observation) : marked(turns[0].text),
    );
  };

  const details = (entry, record) => [
    element("p", "note", `${place(entry)} · ${record.source}${record.kept ? "" : " · discarded by dynamic sampling"}`),
    element("div", "statement", passage(record.problem)),
    element("div", "facts", entry.tags.map((name) => tag(name)), record.gold && labelled("Gold answer ", record.gold)),
    comparison(record),
    advice(record),
    record.forecasts.length > 0 && element("h3", "", "Written forecasts"),
    ...record.forecasts.map((one) => forecast(one, record.scale)),
    element("h3", "", record.gated ? "No rollouts: the problem was gated" : `Rollouts: ${entry.outcome}`),
    ...record.solutions.map(rollout),
  ];

  const select = async (entry) => {
    selected?.option.setAttribute("aria-selected", "false");
    selected = entry;
    list.setAttribute("aria-activedescendant", entry?.option.id ?? "");
    if (!entry) return view.replaceChildren(element("p", "note", "No problem in the sample matches."));
    entry.option.setAttribute("aria-selected", "true");
    const { offsetTop, offsetHeight } = entry.option;
    list.scrollTop = Math.min(offsetTop, Math.max(list.scrollTop, offsetTop + offsetHeight - list.clientHeight));
    view.ariaBusy = "true";
    const record = await unpack(entry.packed);
    if (selected !== entry) return;
    view.replaceChildren(element("div", "", details(entry, record)));
    view.ariaBusy = "false";
  };

  const filter = () => {
    const tags = [...document.querySelectorAll(".chip input:checked")].map((box) => box.value);
    const words = search.value.toLowerCase();
    shown = entries.filter(
      (entry) =>
        tags.every((name) => entry.tags.includes(name)) &&
        (!runs.selectedIndex || entry.run_index === runs.selectedIndex - 1) &&
        entry.preview.toLowerCase().includes(words),
    );
    list.replaceChildren(...shown.map((entry) => entry.option));
    matches.textContent = `${shown.length} of the ${entries.length} on this page`;
    select(shown.includes(selected) ? selected : shown[0]);
  };

  entries.forEach((entry, at) => {
    const facts = element("p", "note", [place(entry), entry.outcome, ...entry.tags].join(" · "));
    entry.option = element("div", "", element("p", "preview", entry.preview), facts);
    Object.assign(entry.option, { id: `problem-${at}`, role: "option", onclick: () => select(entry) });
  });
  list.addEventListener("keydown", (event) => {
    const at = shown.indexOf(selected);
    const next = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: shown.length - 1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    if (shown[next]) select(shown[next]);
  });
  document.querySelector(".controls").addEventListener("input", filter);
  // After Back or a reload, the browser restores the controls without an event, once the page has loaded.
  addEventListener("pageshow", () => setTimeout(filter));
  filter();
}
