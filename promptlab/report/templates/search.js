for (const section of document.querySelectorAll(".pl-searchable")) {
  const [shown, input, more, status] = [".pl-shown", "input", "button", "[role=status]"].map((s) => section.querySelector(s));
  const cards = [...shown.children, ...section.querySelector("template").content.children];
  const texts = cards.map((card) => card.textContent.toLowerCase());
  let limit = 20;
  const draw = () => {
    const wanted = input.value.trim().toLowerCase();
    const found = cards.filter((card, i) => texts[i].includes(wanted));
    shown.replaceChildren(...found.slice(0, limit));
    status.textContent = `Showing ${Math.min(limit, found.length)} of ${found.length}.`;
    more.hidden = found.length <= limit;
  };
  input.addEventListener("input", () => { limit = 20; draw(); });
  more.addEventListener("click", () => { limit += 50; draw(); });
  draw();
}
